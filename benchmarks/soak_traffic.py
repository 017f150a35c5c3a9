"""The soak's requests, and what counts as an answer to one."""

import json
import random
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import httpx

MAX_MODEL_LEN = 1024

_WORDS = [
    "river",
    "stone",
    "水",
    "market",
    "winter",
    "café",
    "engine",
    "letter",
    "garden",
    "🙂",
    "signal",
    "harbour",
    "music",
]
_PREAMBLES = "", "You are a careful assistant. ", "Answer briefly, and in plain words. " * 6
_TOOL = {
    "name": "get_weather",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string", "maxLength": 20}},
        "required": ["city"],
    },
}
_COSTLY = "long prompt", "many choices", "many prompts", "costly regex"
_ENDINGS = '"message_stop"', '"response.completed"', '"response.incomplete"', "data: [DONE]"
_VOLATILE = frozenset(
    [
        "id",
        "item_id",
        "call_id",
        "created",
        "created_at",
        "completed_at",
        "system_fingerprint",
        "usage",
        "object",
        "model",
        "type",
        "index",
        "output_index",
        "content_index",
        "sequence_number",
    ]
)
"""Fields that differ from run to run, or repeat in each chunk."""


@dataclass(frozen=True)
class Request:
    kind: str
    path: str
    body: Mapping[str, object]

    @property
    def is_bad(self) -> bool:
        return self.kind == "bad"


def draw_request(rng: random.Random, adapters: Sequence[str]) -> Request:
    """Prompts share prefixes, and repeat themselves so that n-grams have something to draft."""
    phrase = " ".join(rng.choices(_WORDS, k=rng.randint(3, 10)))
    text = f"{rng.choice(_PREAMBLES)}Repeat this: " + f"{phrase}. " * rng.randint(1, 4)
    chat = {"messages": [{"role": "user", "content": text}], "return_token_ids": True}
    plain = {"prompt": text, "return_token_ids": True}
    endless = {"max_tokens": rng.randint(64, 256), "ignore_eos": True}
    # New schemas and patterns keep coming, so that a cache without a bound shows as growth.
    number = rng.randint(1, 10**6)
    schema = {
        "type": "object",
        "properties": {"word": {"enum": _WORDS}, "size": {"type": "integer", "maximum": number}},
        "required": ["word", "size"],
    }
    kinds: dict[str, tuple[str, Mapping[str, object]]] = {
        "chat": ("chat/completions", chat),
        "long": ("completions", {**plain, **endless, "n": rng.choice([1, 1, 1, 6])}),
        "logprobs": ("chat/completions", {**chat, "logprobs": True, "top_logprobs": 3}),
        "echo": ("completions", {**plain, "echo": True, "logprobs": 2}),
        "n": ("chat/completions", {**chat, "n": rng.randint(2, 4)}),
        "prompts": ("completions", {**plain, "prompt": [text, phrase]}),
        "long prompt": ("completions", {**plain, "prompt": rng.choices(range(99), k=800)}),
        "many choices": ("completions", {**plain, "n": 48, "max_tokens": 3}),
        "many prompts": (
            "completions",
            {"prompt": [[token, 7] for token in range(60)], "max_tokens": 2},
        ),
        "costly regex": ("completions", {**plain, "guided_regex": r"(\w+\s?){1,200}\."}),
        "stop": ("completions", {**plain, "stop": [rng.choice(_WORDS), ". R"]}),
        "penalties": ("completions", {**plain, "repetition_penalty": 1.2, "min_tokens": 4}),
        "schema": ("chat/completions", {**chat, "structured_outputs": {"json": schema}}),
        "regex": ("completions", {**plain, "guided_regex": f"([a-z]+ ){{2,9}}{number}"}),
        "tools": (
            "chat/completions",
            {**chat, "tools": [{"type": "function", "function": _TOOL}], "tool_choice": "required"},
        ),
        "messages": ("messages", {"messages": chat["messages"]}),
        "responses": ("responses", {"input": text, "max_output_tokens": rng.randint(16, 40)}),
        "bad": ("completions", rng.choice([{"prompt": " a" * 2 * MAX_MODEL_LEN}, {"prompt": {}}])),
    }
    (kind,) = rng.choices(list(kinds), [0.2 if kind in _COSTLY else 1 for kind in kinds])
    route, fields = kinds[kind]
    body = {
        "model": rng.choice(adapters) if adapters and rng.random() < 0.3 else None,
        "stream": rng.random() < 0.6,
        "seed": rng.randrange(2**31),
        "temperature": rng.choice([0, 0.7, 1]),
        "top_p": rng.choice([1, 0.9]),
        "max_tokens": None if route == "responses" else rng.randint(4, 40),
        **fields,
    }
    return Request(kind, f"/v1/{route}", body)


def fault_of(request: Request, response: httpx.Response, text: str) -> str | None:
    """Why a whole response is neither an answer nor a clean refusal, if it is not."""
    status = response.status_code
    try:
        objects = _objects(text)
    except ValueError:
        return f"status {status} with a body that is not JSON: {text[:200]!r}"
    has_error = any(each.get("error") or each.get("type") == "error" for each in objects)
    if status == 503 and "retry-after" in response.headers and has_error:
        return None
    if (status, has_error) != ((400, True) if request.is_bad else (200, False)):
        return f"status {status}: {text[-300:]!r}"
    if status == 200 and request.body["stream"] and not any(end in text for end in _ENDINGS):
        return f"a stream without its end: {text[-300:]!r}"
    return None


def was_lost_twice(text: str) -> bool:
    """Whether a reply ends because the replica that it had moved to failed as well."""
    return "the reply could not go on: replica" in text


def content_of(text: str) -> dict[str, str]:
    """All that a reply says, field by field, however it was cut into chunks."""
    content: dict[str, str] = defaultdict(str)
    for each in _objects(text):
        if each.get("type") == "response.in_progress":  # It is repeated to keep a stream alive.
            continue
        choices = each.get("choices")
        parts = [(c["index"], c) for c in choices] if isinstance(choices, list) else [(0, each)]
        for index, part in parts:
            for path, value in _leaves(str(index), part):
                content[path] += value if isinstance(value, str) else f"{value!r} "
    return {path: value for path, value in content.items() if value}


def _objects(text: str) -> list[dict[str, object]]:
    if not text.startswith(("data: ", "event: ", ": ")):
        return [json.loads(text)]
    return [json.loads(line[6:]) for line in text.split("\n") if line.startswith("data: {")]


def _leaves(path: str, value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, dict):
        for key, item in value.items():
            if key not in _VOLATILE or "logprobs" in path:
                yield from _leaves(f"{path}.{key}", item)
    elif isinstance(value, list):
        for item in value:
            yield from _leaves(path, item)
    elif value is not None:
        yield path, value
