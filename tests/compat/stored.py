"""The requests behind the stored outputs, which the generator and the tests both run."""

import json
from pathlib import Path

from tokenmill import LLM, SamplingParams

RELEASE = Path(__file__).parent / "release"
SMALL_ENGINE = {"device": "cpu", "num_threads": 1, "kv_cache_memory_bytes": 2**20}
FORMATS = {
    "auto": {},
    "half": {"dtype": "half"},
    "int8": {"quantization": "int8"},
    "int4": {"quantization": "int4"},
}
KV_FORMATS = "auto", "half", "int4"
PROMPT = "Two whole blocks of this prompt are kept."
STORED_TOKENS = 32
PARAMS = SamplingParams(max_tokens=12, seed=7, logprobs=0, ignore_eos=True)


def reply(model, weight_format, kv_folder=None, kv_role="kv_consumer"):
    """How many of the prompt's tokens were cached, and each new token with its logprob in hex."""
    options = SMALL_ENGINE | FORMATS[weight_format]
    if kv_folder is not None:
        options["kv_transfer_config"] = {
            "kv_connector": "disk",
            "kv_role": kv_role,
            "kv_connector_extra_config": {"path": str(kv_folder)},
        }
    with LLM(model, **options) as llm:
        [output] = llm.generate(PROMPT, PARAMS, use_tqdm=False)
    [choice] = output.outputs
    scored = zip(choice.token_ids, choice.logprobs, strict=True)
    return output.num_cached_tokens, [f"{id_} {top[id_].logprob.hex()}" for id_, top in scored]


def batch_input():
    """Five requests. The second is refused, so the finished part holds an error record too."""
    bodies = [
        ("/v1/completions", {"prompt": "One", "seed": 1}),
        ("/v1/completions", {"prompt": "Two", "temperature": -1}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Three"}], "seed": 3}),
        ("/v1/completions", {"prompt": "Four", "seed": 4}),
        ("/v1/completions", {"prompt": "Five", "seed": 5}),
    ]
    requests = [
        {"custom_id": f"r{n}", "method": "POST", "url": url, "body": body | {"max_tokens": 6}}
        for n, (url, body) in enumerate(bodies, 1)
    ]
    return "".join(f"{json.dumps(request)}\n" for request in requests)
