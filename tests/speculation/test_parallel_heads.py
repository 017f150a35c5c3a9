"""Draft heads under ranks and stages, whose workers run in other processes."""

import json

import pytest

from tests.speculation.test_draft_heads import with_eagle3, with_mtp
from tests.support.connectors import transfer_config
from tests.support.families import PROMPT, open_llm
from tokenmill import SamplingParams

pytestmark = pytest.mark.slow

NOTE_GUESSES = """
import json
from tokenmill.speculation import costs, speculator
from tokenmill.worker import draft_head

graded, propose, logprobs = draft_head.graded, draft_head.HeadProposer.propose, []

def noting(self, contexts):
    logprobs.clear()
    proposals = propose(self, contexts)
    with open({path!r}, "a") as file:
        for context, guess, logprob in zip(contexts, proposals, logprobs, strict=True):
            print(json.dumps([context.tokens, guess.token, logprob]), file=file)
    return proposals

draft_head.graded = lambda token, logprob: logprobs.append(logprob) or graded(token, 0.0)
draft_head.HeadProposer.propose = noting
draft_head.HeadProposer.round_cost = lambda self, count: 0.0
costs.StepCosts.__call__ = lambda self, num_tokens: 1.0
costs.StepCosts.is_untried = lambda self, num_tokens: False
speculator.Acceptance.record = lambda *_: None
"""


@pytest.mark.parametrize(
    ("write", "case", "options"),
    [
        (with_mtp, "qwen3.5", {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}),
        (with_mtp, "glm4-moe", {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
        (with_eagle3, "speculators", {"tensor_parallel_size": 2}),
        (with_eagle3, "original", {"pipeline_parallel_size": 3}),
    ],
    ids=["ranks and stages", "whole experts", "ranks", "stages"],
)
def test_guesses_match_also_after_a_connector_hit(tmp_path, monkeypatch, write, case, options):
    network, head, model, config = write(tmp_path, case)
    notes, site = tmp_path / "guesses", tmp_path / "site"
    site.mkdir()
    (site / "sitecustomize.py").write_text(NOTE_GUESSES.format(path=str(notes)))
    monkeypatch.syspath_prepend(site)
    options = options | {
        "speculative_config": config | {"num_speculative_tokens": 3},
        "kv_transfer_config": transfer_config("disk", path=str(tmp_path / "kv")),
    }
    params = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=0)
    replies = []
    for hit in (0, 32):
        notes.write_text("")
        with open_llm(model, **options) as llm:
            (output,) = llm.generate({"prompt_token_ids": PROMPT[:45]}, params)
        assert output.num_cached_tokens == hit
        replies.append(output.outputs[0].logprobs)
        guesses = {}
        for tokens, *guess in map(json.loads, notes.read_text().splitlines()):
            guesses.setdefault(tuple(tokens), []).append(guess)
        assert any(len(found) == 3 for found in guesses.values())
        for tokens, found in guesses.items():
            head.check(network, tokens, found)
    assert replies[0] == replies[1]
