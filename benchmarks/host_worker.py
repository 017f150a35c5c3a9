"""One side of `benchmarks.host`, offline. It uses only public names, so any release can run it.

It answers each line of JSON on standard input, which has prompts and settings, with another.
"""

import hashlib
import json
import sys
import time

from tokenmill import LLM, SamplingParams, TokensPrompt


def run(llm: LLM, line: str) -> tuple[float, float, str]:
    """Seconds, CPU seconds, and a digest of every text, token and logprob."""
    prompts, settings = json.loads(line)
    inputs = [TokensPrompt(prompt_token_ids=prompt) for prompt in prompts]
    params = [SamplingParams(seed=index, **settings) for index in range(len(prompts))]
    began, cpu_began = time.perf_counter(), time.process_time()
    replies = [output.outputs[0] for output in llm.generate(inputs, params, use_tqdm=False)]
    logprobs = [list(reply.logprobs or ()) for reply in replies]
    seconds, cpu_seconds = time.perf_counter() - began, time.process_time() - cpu_began
    digest = hashlib.sha256()
    for reply, positions in zip(replies, logprobs, strict=True):
        assert len(reply.token_ids) == settings["max_tokens"]
        assert len(positions) == ("logprobs" in settings) * len(reply.token_ids)
        assert all(type(position) is dict for position in positions), "built only when read"
        entries = [
            (token_id, entry.logprob, entry.rank, entry.decoded_token)
            for position in positions
            for token_id, entry in position.items()
        ]
        digest.update(json.dumps([reply.text, reply.token_ids, entries]).encode())
    return seconds, cpu_seconds, digest.hexdigest()


if __name__ == "__main__":
    engine = LLM(sys.argv[1], **json.loads(sys.argv[2]))
    for request in sys.stdin:
        print(json.dumps(run(engine, request)), flush=True)
