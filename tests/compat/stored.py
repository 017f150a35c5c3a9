"""The requests behind the stored outputs, which the generator and the tests both run."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tokenmill import LLM, SamplingParams
from tokenmill.errors import ConfigError

RELEASE = Path(__file__).parent / "release"
SMALL_ENGINE = {"device": "cpu", "num_threads": 1, "kv_cache_memory_bytes": 2**20}
FORMATS = {
    "auto": {},
    "half": {"dtype": "half"},
    "int8": {"quantization": "int8"},
    "int4": {"quantization": "int4"},
}
KV_FORMATS = "auto", "half", "int4"
LATER_OPTIONS = {
    "float16 cache": {"kv_cache_dtype": "float16"},
    "int8 cache": {"kv_cache_dtype": "int8"},
    "dummy": {"load_format": "dummy"},
}
"""A job's format may go on with one of these, as in "int4+int8 cache"."""
PROMPT = "Two whole blocks of this prompt are kept."
STORED_TOKENS = 32
PARAMS = SamplingParams(max_tokens=12, seed=7, logprobs=0, ignore_eos=True)


def replies(model, jobs):
    """A reply for each job, which is the other arguments of `_reply`, from one new process.

    Without a `model`, each job begins with its own.

    The release scales int4 weights with NumPy's `power`, whose AVX-512 version rounds differently.
    Only a new process can turn that off. The names are those of new and of old NumPy versions.
    """
    argv = [sys.executable, "-P", __file__, model or "", json.dumps(jobs, default=str)]
    with tempfile.TemporaryDirectory() as cache:
        env = {"NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512F AVX512_SKX", "XDG_CACHE_HOME": cache}
        return json.loads(subprocess.check_output(argv, env=os.environ | env, timeout=120))


def _reply(model, instruction_set, weight_format, kv_folder=None, kv_role="kv_consumer"):
    """How many of the prompt's tokens were cached, and each new token with its logprob in hex.

    None if this CPU lacks the instruction set.
    """
    os.environ["TOKENMILL_CPU_ISA"] = instruction_set
    options = dict(SMALL_ENGINE)
    for name in weight_format.split("+"):
        options |= (FORMATS | LATER_OPTIONS)[name]
    if kv_folder is not None:
        options["kv_transfer_config"] = {
            "kv_connector": "disk",
            "kv_role": kv_role,
            "kv_connector_extra_config": {"path": str(kv_folder)},
        }
    try:
        llm = LLM(model, **options)
    except ConfigError as error:
        if "TOKENMILL_CPU_ISA" in str(error):
            return None
        raise
    with llm:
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


if __name__ == "__main__":
    print(
        json.dumps([_reply(*filter(None, sys.argv[1:2]), *job) for job in json.loads(sys.argv[2])])
    )
