import itertools
import json
import math
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.server import running_server
from tokenmill import LLM, SamplingParams
from tokenmill.frontend.generate.generation import Generation
from tokenmill.messages.request import EngineOutput

PATH = "/v1/completions"
PROMPT = "The capital of France is"


def complete(server, **body):
    return server.post(PATH, **{"prompt": PROMPT, "temperature": 0, **body})["choices"][0]


def joined(chunks):
    """What a client makes of a stream: {index: choice}."""
    choices = {}
    for piece in (choice for chunk in chunks for choice in chunk["choices"]):
        whole = choices.setdefault(piece["index"], piece)
        if whole is not piece:
            assert whole["finish_reason"] is None
            whole["text"] += piece["text"]
            whole["finish_reason"], whole["stop_reason"] = (
                piece["finish_reason"],
                piece["stop_reason"],
            )
            for key, values in (piece["logprobs"] or {}).items():
                whole["logprobs"][key] += values
    return choices


def test_the_openai_client_gets_what_the_offline_engine_gives(client, tiny_model):
    params = {"seed": 3, "max_tokens": 12, "temperature": 0.8, "presence_penalty": 0.5}
    extras = {"top_k": 40, "min_p": 0.01, "repetition_penalty": 1.2}
    with LLM(tiny_model, kv_cache_memory_bytes=2**22) as llm:
        [offline] = llm.generate(PROMPT, SamplingParams(**params, **extras), use_tqdm=False)
    reply = client.completions.create(model="tiny", prompt=PROMPT, **params, extra_body=extras)
    assert reply.choices[0].text == offline.outputs[0].text
    assert reply.usage.prompt_tokens == len(offline.prompt_token_ids)
    assert reply.usage.completion_tokens == 12
    assert reply.system_fingerprint == llm.fingerprint


@pytest.mark.parametrize("echo", [False, True])
@pytest.mark.parametrize(
    ("logprobs", "count"), [(None, None), (0, 0), (3, 3), (False, 0), (True, 1)]
)
def test_every_form_of_logprobs_streamed_or_not(server, logprobs, count, echo):
    body = {"prompt": PROMPT, "max_tokens": 4, "seed": 1, "logprobs": logprobs, "echo": echo}
    [whole] = server.post(PATH, **body)["choices"]
    assert joined(server.events(PATH, **body)) == {0: whole}
    assert whole["text"].startswith(PROMPT) == echo
    scores = whole["logprobs"]
    if count is None:
        assert scores is None
        return
    assert len(scores["tokens"]) == 4 + 5 * echo
    rows = zip(scores["tokens"], scores["token_logprobs"], scores["top_logprobs"], strict=True)
    for token, logprob, top in itertools.islice(rows, int(echo), None):
        assert top[token] == logprob
        assert len(top) in (count, count + 1)


@pytest.mark.parametrize("max_tokens", [0, 1])
@pytest.mark.parametrize("as_ids", [False, True])
def test_echo_scores_the_prompt_as_transformers_does(
    server, tiny_model, reference_tokenizer, max_tokens, as_ids
):
    import torch
    from transformers import AutoModelForCausalLM

    ids = reference_tokenizer.encode(PROMPT)
    model = AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.float32)
    with torch.no_grad():
        expected = model(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)
    choice = complete(
        server, prompt=ids if as_ids else PROMPT, echo=True, logprobs=1, max_tokens=max_tokens
    )
    scores = choice["logprobs"]
    assert len(scores["tokens"]) == len(ids) + max_tokens
    assert scores["token_logprobs"][0] is scores["top_logprobs"][0] is None
    assert scores["token_logprobs"][1 : len(ids)] == pytest.approx(
        expected[range(len(ids) - 1), ids[1:]].tolist(), abs=0.1
    )
    assert choice["text"].startswith(PROMPT)


def test_a_prompt_of_one_token_can_be_echoed(server):
    scores = complete(server, prompt=[42], echo=True, logprobs=1, max_tokens=0)["logprobs"]
    assert scores["token_logprobs"] == [None]


def test_offsets_point_into_the_text_and_split_characters_are_spelt_as_bytes(server):
    with server.saying("a 🦩 flies"):
        choice = complete(server, prompt="Ça va<|im_end|> bien", echo=True, logprobs=0)
    text, scores = choice["text"], choice["logprobs"]
    assert text == "Ça va<|im_end|> biena 🦩 flies"
    pairs = list(zip(scores["tokens"], scores["text_offset"], strict=True))[:-1]
    assert any(token.startswith("bytes:\\x") for token, _ in pairs)
    for token, offset in pairs:
        assert token.startswith("bytes:") or text[offset:].startswith(token)


def test_logprobs_are_finite_and_taken_before_sampling_settings(server):
    body = {"prompt": PROMPT, "max_tokens": 3, "logprobs": 5}
    raw = server.http.post(PATH, json=body | {"top_k": 1, "temperature": 0.3}).text
    scores = json.loads(raw, parse_constant=pytest.fail)["choices"][0]["logprobs"]
    assert all(math.isfinite(x) for top in scores["top_logprobs"] for x in top.values())
    assert scores == complete(server, **body)["logprobs"]


def test_lists_of_prompts_keep_their_order(server, reference_tokenizer):
    prompts = ["One", "Two words", "And then three"]
    body = {"n": 2, "seed": 5, "max_tokens": 3}
    alone = [c["text"] for p in prompts for c in server.post(PATH, prompt=p, **body)["choices"]]
    ids = [reference_tokenizer.encode(prompt) for prompt in prompts]
    for batch in (prompts, ids):
        reply = server.post(PATH, prompt=batch, **body)
        assert [(c["index"], c["text"]) for c in reply["choices"]] == list(enumerate(alone))
        assert reply["usage"]["prompt_tokens"] == sum(map(len, ids))
        assert reply["usage"]["completion_tokens"] == 18
        assert joined(server.events(PATH, prompt=batch, **body)) == dict(
            enumerate(reply["choices"])
        )


@pytest.mark.parametrize("seed", [0, 7])
def test_a_seed_gives_the_same_text_alone_and_under_load(server, seed):
    def draw(seed):
        return complete(server, seed=seed, temperature=1, max_tokens=12)["text"]

    alone = draw(seed)
    with ThreadPoolExecutor(8) as pool:
        texts = list(pool.map(draw, [None, 1, seed, -1, 2, seed, -1, None]))
    assert texts[2] == texts[5] == alone
    assert len(set(texts)) == 7


def test_include_usage_adds_one_last_chunk(server):
    body = {"prompt": PROMPT, "max_tokens": 3, "temperature": 0}
    *chunks, last = server.events(PATH, **body, stream_options={"include_usage": True})
    assert (last["choices"], last["usage"]) == ([], server.post(PATH, **body)["usage"])
    assert all(chunk["choices"] and "usage" not in chunk for chunk in chunks)
    assert all(chunk["choices"] for chunk in server.events(PATH, **body))


def test_max_tokens_defaults_to_16_and_is_an_upper_bound(server):
    assert server.post(PATH, prompt=PROMPT, ignore_eos=True)["usage"]["completion_tokens"] == 16
    reply = server.post(PATH, prompt=[5] * 2045, max_tokens=10**9, ignore_eos=True)
    assert reply["usage"]["total_tokens"] == 2048
    assert reply["choices"][0]["finish_reason"] == "length"


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_over_the_limit_is_refused_before_any_event(client, stream):
    with pytest.raises(openai.BadRequestError, match=r"2048.*3000") as caught:
        client.completions.create(model="tiny", prompt=[[5], [5] * 3000], stream=stream)
    assert caught.value.param == "prompt"


def test_cached_tokens_are_reported_and_a_salt_keeps_caches_apart(server):
    def cached(**body):
        usage = server.post(PATH, prompt=list(range(900, 940)), max_tokens=1, **body)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached(), cached(), cached(cache_salt="a"), cached(cache_salt="a")] == [0, 32, 0, 32]


def test_fields_that_restrict_tokens(server):
    def ids(**body):
        return complete(server, return_token_ids=True, max_tokens=5, **body)["token_ids"]

    free = ids()
    assert set(ids(allowed_token_ids=[100, 200])) <= {100, 200}
    assert ids(logit_bias={"300": 100}) == [300] * 5
    assert ids(stop_token_ids=[free[0]]) == free[:1]
    assert complete(server, stop_token_ids=[free[0]])["stop_reason"] == free[0]
    assert ids(logit_bias={"2": 100}) == [2]
    assert ids(logit_bias={"2": 100}, ignore_eos=True) == [2] * 5
    assert ids(logit_bias={"2": 100}, min_tokens=3)[2:] != [2] * 3
    assert len(ids(logit_bias={"2": 100}, min_tokens=3)) == 4
    [word] = server.llm.tokenizer.encode(" cat")
    assert word not in ids(logit_bias={str(word): 100}, bad_words=["cat"])


def test_fields_that_shape_the_text(server):
    with server.saying("one<|im_start|>two, three"):
        assert complete(server)["text"] == "onetwo, three"
        assert complete(server, skip_special_tokens=False)["text"] == "one<|im_start|>two, three"
        assert complete(server, stop=",")["text"] == "onetwo"
        assert complete(server, stop=[","], include_stop_str_in_output=True)["text"] == "onetwo,"


def test_truncation_keeps_the_end_of_the_prompt(server, reference_tokenizer):
    choice = complete(
        server, truncate_prompt_tokens=2, return_token_ids=True, echo=True, max_tokens=0
    )
    assert choice["prompt_token_ids"] == reference_tokenizer.encode(PROMPT)[-2:]
    assert choice["text"] == " France is"


def test_prompt_logprobs_agree_with_echo(server):
    choice = complete(
        server,
        echo=True,
        logprobs=3,
        prompt_logprobs=0,
        max_tokens=0,
        return_token_ids=True,
        return_tokens_as_token_ids=True,
    )
    ids, (first, *positions) = choice["prompt_token_ids"], choice["prompt_logprobs"]
    assert first is None
    assert [list(position) for position in positions] == [[str(id_)] for id_ in ids[1:]]
    assert [next(iter(p.values()))["logprob"] for p in positions] == (
        choice["logprobs"]["token_logprobs"][1:]
    )
    assert choice["logprobs"]["tokens"] == [f"token_id:{id_}" for id_ in ids]


def test_defaults_come_from_the_request_then_the_operator(server, tiny_model):
    overrides = {"temperature": 0, "max_new_tokens": 3}
    with running_server(
        tiny_model, override_generation_config=overrides, scheduling_policy="priority"
    ) as other:
        greedy = complete(server, max_tokens=3)["text"]
        assert other.post(PATH, prompt=PROMPT, priority=-1)["choices"][0]["text"] == greedy
        asked = {"temperature": 1, "seed": 1, "max_tokens": 5}
        assert complete(other, **asked) == complete(server, **asked)


def test_the_reasoning_parser_flag_decides_where_a_grammar_starts(tiny_model):
    template = "{{ messages }}<think>"
    with running_server(tiny_model, {"reasoning_parser": "none"}, chat_template=template) as server:
        reply = server.post("/v1/completions", prompt="Well <think>", guided_choice=["yes"])
        free = server.post("/v1/completions", prompt="<think>", thinking_token_budget=0, seed=1)
    assert reply["choices"][0]["text"] == "yes"
    assert not free["choices"][0]["text"].startswith("</think>")


@pytest.mark.parametrize("scores", [{"echo": True, "logprobs": 1}, {"prompt_logprobs": 1}])
def test_a_request_that_fails_before_its_prompt_is_scored_names_the_cause(
    server, monkeypatch, scores
):
    def lose(self, index, output, update=Generation.update):
        lost = EngineOutput(output.request_id, (), (), (), 0, "error", "it died", retryable=True)
        update(self, index, lost)

    monkeypatch.setattr(Generation, "update", lose)
    body = {"prompt": PROMPT, "max_tokens": 1, **scores}
    assert "it died" in server.refusal(PATH, 503, **body)["message"]
    assert "it died" in server.events(PATH, **body)[-1]["error"]["message"]
