"""Every pair of engine features, turned on together, changes no bit.

A new feature adds a row to `FEATURES`, which says how to turn it on and how to tell that it was at
work. A new kind of model adds a row to `MODELS`.
"""

import inspect
import itertools
import json
import logging
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import pytest

from tests.support.adapters import write_adapter
from tests.support.models import write_llama
from tests.support.traffic import FEW, WORDS, bits, mixed_requests
from tokenmill import LLM, LoRARequest, SamplingParams
from tokenmill.messages.request import EngineStats
from tokenmill.scheduler.scheduler import Scheduler

VOCAB_SIZE = 2048
"""With a whole vocabulary, loading it would take most of each test's time."""
BASE = {"num_threads": 1, "enable_lora": True}
CHUNK = 19
SMALL_STATE = {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_value_head_dim": 8}
"""A tight cache then has slots for several running requests, so that it runs out of blocks."""


@dataclass(frozen=True)
class Model:
    write: Callable[[Path], str]
    """Writes a checkpoint of `VOCAB_SIZE` tokens, with SmolLM2's tokenizer files."""
    tight_cache_bytes: int
    """Holds any one request of `make_requests`, but not two of its long replies."""
    impossible: Mapping[str, str] = field(default_factory=lambda: {"mtp": "it has no such head"})
    """Features that it cannot have, each with the reason."""
    long_reply: int = 72
    stage_share: float = 0.5
    """The share of a block's bytes that the larger of two stages holds."""
    quick: tuple[str, ...] | None = None
    """If given, only the pairs among these features are outside the slow suite."""
    kv_cache_dtype: str = "auto"


def family(case, *, mtp=False, **changes):
    def write(folder):
        from tests.support.draft_heads import Mtp
        from tests.support.families import CONFIGS, random_network

        write_llama(folder, vocab_size=VOCAB_SIZE)  # For its tokenizer files.
        config = CONFIGS[case] | {"vocab_size": VOCAB_SIZE, "hidden_size": 64} | changes
        (network := random_network(config)).save_pretrained(folder)
        return Mtp(network).randomize().add_to(folder) if mtp else str(folder)

    return write


MODELS = {
    "llama": Model(lambda folder: write_llama(folder, vocab_size=VOCAB_SIZE), 8 * 4096),
    # Each convolution's row is as wide as keys and values, so the groups are two layers each.
    "lfm2": Model(
        family("lfm2", num_hidden_layers=4, full_attn_idxs=[1, 3]),
        16 * 4096,
        long_reply=110,
        stage_share=1,
        quick=("chunks", "preemption", "ngram", "connector"),
    ),
    "llama with an 8-bit cache": Model(
        lambda folder: write_llama(folder, vocab_size=VOCAB_SIZE),
        8 * 2048,
        quick=("chunks", "preemption", "ngram", "connector"),
        kv_cache_dtype="int8",
    ),
    # Half of the memory goes to state slots.
    "qwen3.5": Model(
        family("qwen3.5", mtp=True, num_hidden_layers=4, head_dim=16, **SMALL_STATE),
        17 * 4096,
        impossible={},
        quick=("chunks", "preemption", "two plans", "mtp", "connector"),
    ),
    "deepseek-v3": Model(family("deepseek-v3", kv_lora_rank=48), 8 * 4096, quick=("chunks",)),
    "gemma4": Model(family("gemma4-moe"), 32 * 4096, long_reply=119, quick=("chunks", "ngram")),
    "cohere": Model(family("cohere"), 8 * 4096, quick=("chunks", "preemption", "ngram")),
}


class Setup(NamedTuple):
    model: Model
    path: str
    folder: str
    pair: tuple[str, str]


@dataclass
class Replica:
    """What one scheduler did."""

    plans: list = field(default_factory=list)
    in_flight: deque = field(default_factory=deque)
    overlapped: bool = False
    """A plan with spans was made while another was in flight."""
    ran_ahead: bool = False
    """A request was planned again before the token that it was drawing was known."""

    def note(self, plan):
        earlier = [span for other in self.in_flight for span in other.spans]
        drawing = {span.request_id for span in earlier if span.samples}
        self.overlapped |= bool(earlier and plan.spans)
        self.ran_ahead |= any(span.request_id in drawing for span in plan.spans)
        self.plans.append(plan)
        self.in_flight.append(plan)


class Run(NamedTuple):
    stats: EngineStats
    replicas: list[Replica]
    log: str


class Feature(NamedTuple):
    options: Callable[[Setup], dict]
    was_active: Callable[[Run], bool]


def cut_prompts(run):
    plans = [plan for replica in run.replicas for plan in replica.plans]
    largest = max(sum(span.end - span.start for span in plan.spans) for plan in plans)
    return largest == CHUNK and any(not span.samples for plan in plans for span in plan.spans)


def swapped_adapters(run):
    filled = [[slot for plan in r.plans for slot, _ in plan.adapters] for r in run.replicas]
    return any(slots[:2] == [0, 0] for slots in filled)


def kept_some_drafts_and_rejected_others(run):
    return 0 < run.stats.num_accepted_tokens < run.stats.num_draft_tokens


def tight_cache(setup):
    """A stage has only some of the layers, and a draft model or head takes memory too."""
    size = setup.model.tight_cache_bytes
    size = int(size * setup.model.stage_share) if "stages" in setup.pair else size
    size *= 2 if "draft model" in setup.pair else 1
    size = size * 3 // 2 if {"mtp", "eagle3"} & set(setup.pair) else size
    return {"kv_cache_memory_bytes": size}


def draft_model(setup):
    config = {"model": setup.path, "quantization": "int4", "num_speculative_tokens": 3}
    return {"speculative_config": config}


def eagle3(setup):
    import transformers

    from tests.support.draft_heads import Eagle3

    network = SimpleNamespace(config=transformers.AutoConfig.from_pretrained(setup.path))
    head = Eagle3(network, range(1000), eagle_aux_hidden_state_layer_ids=[0, 1, 2]).randomize()
    path = head.save(Path(setup.folder, "my-eagle3"), "speculators")
    return {"speculative_config": {"model": path, "num_speculative_tokens": 3}}


def disk_connector(setup):
    config = {"kv_connector": "disk", "kv_connector_extra_config": {"path": setup.folder}}
    return {"kv_transfer_config": config}


FEATURES = {
    "chunks": Feature(lambda _: {"max_num_batched_tokens": CHUNK}, cut_prompts),
    "threads": Feature(lambda _: {"num_threads": 2}, lambda run: " 2 threads" in run.log),
    "no prefix cache": Feature(
        lambda _: {"enable_prefix_caching": False}, lambda run: run.stats.prefix_cache_hits == 0
    ),
    "preemption": Feature(tight_cache, lambda run: run.stats.num_preemptions > 0),
    "one adapter slot": Feature(lambda _: {"max_loras": 1}, swapped_adapters),
    "two plans": Feature(
        lambda _: {"async_scheduling": True}, lambda run: any(r.ran_ahead for r in run.replicas)
    ),
    "ngram": Feature(
        lambda _: {"speculative_config": {"method": "ngram", "num_speculative_tokens": 4}},
        kept_some_drafts_and_rejected_others,
    ),
    "draft model": Feature(draft_model, kept_some_drafts_and_rejected_others),
    "mtp": Feature(
        lambda _: {"speculative_config": {"method": "mtp"}}, kept_some_drafts_and_rejected_others
    ),
    "eagle3": Feature(eagle3, kept_some_drafts_and_rejected_others),
    "connector": Feature(disk_connector, lambda run: run.stats.num_transferred_tokens > 0),
    "stages": Feature(
        lambda _: {"pipeline_parallel_size": 2}, lambda run: any(r.overlapped for r in run.replicas)
    ),
    "replicas": Feature(
        lambda _: {"data_parallel_size": 2},
        lambda run: sum(any(plan.spans for plan in r.plans) for r in run.replicas) == 2,
    ),
}
DRAFTS = "ngram", "draft model", "mtp", "eagle3"
IMPOSSIBLE = {
    ("no prefix cache", "connector"): "a connector loads into the prefix cache",
    ("two plans", "stages"): "a pipeline has one plan in flight for each stage, and no more",
    **dict.fromkeys(itertools.combinations(DRAFTS, 2), "an engine has one source of drafts"),
}
CASES = [
    pytest.param(
        name,
        pair,
        id=f"{name}: {' + '.join(pair)}",
        marks=() if set(pair) <= set(model.quick or FEATURES) else pytest.mark.slow,
    )
    for name, model in MODELS.items()
    for pair in itertools.combinations(FEATURES, 2)
    if pair not in IMPOSSIBLE and model.impossible.keys().isdisjoint(pair)
]


def make_requests(long_reply):
    """Every per-request feature, and then four long replies, so that each replica gets two.

    A request is admitted with a block to spare, so only a long reply runs out of blocks.
    """
    mixed = [
        ({"prompt_token_ids": [id_ % VOCAB_SIZE for id_ in prompt["prompt_token_ids"]]}, params)
        for prompt, params in mixed_requests(max_tokens=20)
    ]
    settings = {"max_tokens": long_reply, "ignore_eos": True, "logit_bias": FEW, "logprobs": 2}
    long = [
        ({"prompt_token_ids": [word] * 9}, SamplingParams(seed=word, **settings)) for word in WORDS
    ]
    return mixed, long


def cut_tokenizer(path):
    """Keep the first `VOCAB_SIZE` tokens."""
    file = Path(path, "tokenizer.json")
    tokenizer = json.loads(file.read_bytes())
    model = tokenizer["model"]
    kept = model["vocab"] = {text: id_ for text, id_ in model["vocab"].items() if id_ < VOCAB_SIZE}
    model["merges"] = [merge for merge in model["merges"] if merge.replace(" ", "") in kept]
    file.write_text(json.dumps(tokenizer))


@pytest.fixture(scope="module")
def traffic(request, tmp_path_factory):
    """A model, its checkpoint, requests, their adapters, and what each request gets alone."""
    model, folder = MODELS[request.param], tmp_path_factory.mktemp("pairs")
    path = model.write(folder / "model")
    cut_tokenizer(path)
    mixed, long = make_requests(model.long_reply)
    with LLM(path, enable_prefix_caching=False, kv_cache_dtype=model.kv_cache_dtype, **BASE) as llm:
        modules = llm.model_config.linear_modules
        adapters = [
            LoRARequest(f"a{n}", n, write_adapter(folder / str(n), modules, seed=n)) for n in (1, 2)
        ]
        chosen = [[None, *adapters][index % 3] for index in range(len(mixed))]
        chosen += [None, None, adapters[0], adapters[0]]  # The last in line are preempted.
        pairs = zip(mixed + long, chosen, strict=True)
        alone = [bits(llm, [each], lora_request=adapter)[0] for each, adapter in pairs]
        for index in (1, 2):
            assert bits(llm, [mixed[index]]) != [alone[index]], "the adapter changes nothing"
    return model, path, mixed + long, chosen, alone


def make_drafts_cheap(patch):
    """Measured times decide how much is drafted, and those of a loaded machine could say none.

    Such drafts would always make plans wait, so by turns half of the requests run ahead instead.
    """
    import itertools

    from tokenmill.speculation.costs import StepCosts
    from tokenmill.speculation.draft_model import DraftModelProposer
    from tokenmill.speculation.speculator import Speculator
    from tokenmill.worker.draft_head import HeadProposer

    add_drafts, turns = Speculator.add_drafts, itertools.cycle([True] * 4 + [False] * 4)

    def hold_by_turns(self, plan, contexts, result, *rest):
        add_drafts(self, plan, contexts, result, *rest)
        result.holds_plans = next(turns)
        if not result.holds_plans:
            result.drafts = {id_: drafts for id_, drafts in result.drafts.items() if id_ % 2}

    patch(Speculator, "add_drafts", hold_by_turns)
    patch(StepCosts, "__call__", lambda self, num_tokens: 1e-3)
    patch(DraftModelProposer, "round_cost", lambda self, count: 0.0)
    patch(HeadProposer, "round_cost", lambda self, count: 0.0)


@pytest.fixture
def _cheap_drafts(tmp_path, monkeypatch):
    """Here and in worker processes, which inherit `sys.path` and so run this `sitecustomize`."""
    make_drafts_cheap(monkeypatch.setattr)
    source = f"{inspect.getsource(make_drafts_cheap)}\nmake_drafts_cheap(setattr)\n"
    (tmp_path / "sitecustomize.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)


@pytest.fixture
def replicas(monkeypatch):
    """A `Replica` for each scheduler that is used."""
    seen = defaultdict(Replica)
    schedule, commit = Scheduler.schedule, Scheduler.commit

    def noting_schedule(self):
        if (plan := schedule(self)) is not None:
            seen[self].note(plan)
        return plan

    def noting_commit(self, plan, result):
        seen[self].in_flight.popleft()
        return commit(self, plan, result)

    monkeypatch.setattr(Scheduler, "schedule", noting_schedule)
    monkeypatch.setattr(Scheduler, "commit", noting_commit)
    return seen


@pytest.mark.usefixtures("_cheap_drafts")
@pytest.mark.parametrize(("traffic", "pair"), CASES, indirect=["traffic"], scope="module")
def test_no_bit_changes(traffic, pair, replicas, tmp_path, caplog):
    model, path, requests, adapters, expected = traffic
    caplog.set_level(logging.INFO, "tokenmill")
    first, second = (
        FEATURES[name].options(Setup(model, path, str(tmp_path), pair)) for name in pair
    )
    with LLM(path, kv_cache_dtype=model.kv_cache_dtype, **BASE | first | second) as llm:
        assert bits(llm, requests, lora_request=adapters) == expected
        used, hits = list(replicas.values()), llm.stats().prefix_cache_hits
        if "connector" in pair:
            llm.reset_prefix_cache()
            assert bits(llm, requests, lora_request=adapters) == expected
        run = Run(llm.stats(), used, caplog.text)
    assert run.stats.num_free_blocks == run.stats.num_blocks
    assert run.stats.num_free_state_slots == run.stats.num_state_slots
    assert ("int8 keys and values" in run.log) == (model.kv_cache_dtype == "int8")
    # In so little memory, a snapshot and its blocks seldom both last until they are asked for.
    assert hits or "no prefix cache" in pair or (run.stats.num_state_slots and "preemption" in pair)
    assert not [name for name in pair if not FEATURES[name].was_active(run)], run.stats
