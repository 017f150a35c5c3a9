import contextlib
import dataclasses
import gc
import inspect
import json
import re
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tokenmill import LLM, EngineArgs, SamplingParams, StructuredOutputsParams
from tokenmill.distributed.parallel_state import destroy_model_parallel
from tokenmill.engine.core import EngineCore
from tokenmill.errors import ConfigError, EngineStoppedError, InvalidRequestError
from tokenmill.scheduler.scheduler import Scheduler

PROMPT = "The mill stood by the river"
GREEDY = SamplingParams(temperature=0)
EOS = 2


def reply(llm, prompt=PROMPT, **settings):
    return llm.generate(prompt, SamplingParams(**{"temperature": 0, **settings}))[0].outputs[0]


def test_every_form_of_a_prompt_gives_the_same_reply(llm, tokenizer):
    ids = tokenizer.encode(PROMPT)
    forms = [PROMPT, {"prompt": PROMPT}, *({"prompt_token_ids": x} for x in (ids, np.array(ids)))]
    outputs = llm.generate(iter(forms), GREEDY)
    assert [output.prompt for output in outputs] == [PROMPT, PROMPT, None, None]
    assert len({output.request_id for output in outputs}) == 4
    for output in outputs:
        assert (output.prompt_token_ids, output.finished) == (ids, True)
        assert output.outputs == [reply(llm)]
    choice = outputs[0].outputs[0]
    assert (len(choice.token_ids), choice.finish_reason) == (16, "length")
    assert choice.text == tokenizer.decode(choice.token_ids)
    assert (choice.logprobs, choice.cumulative_logprob) == (None, None)
    assert llm.generate([]) == []


@pytest.mark.parametrize(
    ("settings", "are_joined"),
    [
        ({}, True),
        ({"logprobs": 3, "prompt_logprobs": 1, "n": 2}, True),
        ({"logprob_token_ids": [5, 9]}, True),
        ({"stop_token_ids": [*range(100, 130)], "logprobs": 0}, True),
        ({"stop": ["the end"]}, False),
        ({"structured_outputs": StructuredOutputsParams(regex="[a-z ]{300}")}, False),
    ],
)
def test_a_batch_takes_its_tokens_several_at_a_time(llm, monkeypatch, settings, are_joined):
    params = [SamplingParams(seed=s, max_tokens=23, ignore_eos=True, **settings) for s in range(5)]
    sizes, step = [], EngineCore.step

    def watched(engine):
        outputs = step(engine)
        sizes.extend(len(output.token_ids) for output in outputs)
        return outputs

    monkeypatch.setattr(EngineCore, "step", watched)
    alone = [llm.generate(PROMPT, each)[0] for each in params]
    assert max(sizes) == 1
    together = llm.generate([PROMPT] * 5, params)
    assert max(sizes) == (5 if are_joined else 1)
    for ours, theirs in zip(together, alone, strict=True):
        assert (ours.outputs, ours.prompt_logprobs) == (theirs.outputs, theirs.prompt_logprobs)


def test_older_vllms_keyword_for_ids(llm):
    ids = [[5, 6, 7], [8, 9]]
    outputs = llm.generate(sampling_params=GREEDY, prompt_token_ids=ids, priority=0)
    assert [output.outputs for output in outputs] == [[reply(llm, each)] for each in ids]
    with pytest.raises(InvalidRequestError, match="not both"):
        llm.generate("a", prompt_token_ids=ids)


def test_a_template_gets_content_only_as_a_string(llm):
    with pytest.raises(InvalidRequestError, match="chat_template_content_format"):
        llm.chat([{"role": "user", "content": "a"}], chat_template_content_format="list")


def test_a_script_for_vllm_starts_and_frees_a_model(tiny_model, llm):
    args = EngineArgs(tiny_model, num_threads=1, trust_remote_code=True, max_model_len="auto")
    other = LLM.from_engine_args(args)
    assert reply(other) == reply(llm)
    other.itself, alive = other, weakref.ref(other)
    del other
    destroy_model_parallel()
    assert alive() is None


def test_a_list_of_ids_is_one_prompt(llm, tokenizer):
    ids = tokenizer.encode(PROMPT)
    outputs = llm.generate(ids, GREEDY) + llm.generate([ids, ids], GREEDY)
    assert [output.outputs for output in outputs] == [[reply(llm)]] * 3
    with pytest.raises(InvalidRequestError, match="integer token ids, got 'a'"):
        llm.generate([5, "a"])


def test_chat_is_generate_on_the_rendered_template(llm):
    chats = [[{"role": "user", "content": text}] for text in ("Hi", "Why?")]
    for chat, output in zip(chats, llm.chat(chats, GREEDY), strict=True):
        text = llm.get_tokenizer().apply_chat_template(
            chat, tokenize=False, add_generation_prompt=True
        )
        assert output.prompt == text
        assert output.outputs == llm.chat(chat, GREEDY)[0].outputs == [reply(llm, text)]


@pytest.mark.parametrize("seed", [0, 7, -2, 2**70 + 3])
def test_choices_differ_and_repeat(llm, seed):
    params = SamplingParams(n=3, seed=seed)
    first, second = llm.generate([PROMPT] * 2, params)
    assert first.outputs == second.outputs
    assert [choice.index for choice in first.outputs] == [0, 1, 2]
    assert first.outputs[0] == reply(llm, temperature=1, seed=seed)
    (neighbour,) = llm.generate(PROMPT, dataclasses.replace(params, seed=seed + 1))
    assert len({choice.text for choice in first.outputs + neighbour.outputs}) == 6


def test_a_seed_of_minus_one_is_no_seed(llm):
    first, second = llm.generate([PROMPT] * 2, SamplingParams(seed=-1))
    assert first.outputs != second.outputs


def test_the_engine_seed_reproduces_a_run(llm, tiny_model):
    def texts(llm):
        return [output.outputs[0].text for output in llm.generate([PROMPT] * 2)]

    with LLM(tiny_model, seed=0) as one, LLM(tiny_model, seed=0) as other:
        seeded = texts(one)
        assert seeded == texts(other)
    assert len({*seeded, *texts(llm), *texts(llm)}) == 6


@pytest.mark.parametrize("settings", [{"temperature": 1e-40}, {"top_p": 0}, {"top_k": 1}])
def test_the_limits_of_sampling_are_greedy(llm, settings):
    assert reply(llm, **{"temperature": 1, **settings}) == reply(llm)


def test_a_stop_string_ends_the_reply_and_the_work(llm, tokenizer, monkeypatch):
    settings = {"temperature": 1, "seed": 1, "max_tokens": 50}
    whole = reply(llm, **settings)
    before = tokenizer.decode(whole.token_ids[:4])
    stop = whole.text[len(before) - 2 : len(before) + 1]
    steps, step = [], EngineCore.step
    monkeypatch.setattr(EngineCore, "step", lambda engine: steps.append(step(engine)) or steps[-1])
    cut = reply(llm, stop=stop, **settings)
    assert (cut.text, cut.token_ids) == (before[:-2], whole.token_ids[:5])
    assert (cut.finish_reason, cut.stop_reason, sum(map(len, steps))) == ("stop", stop, 5)


def test_end_of_sequence_can_be_put_off_or_ignored(llm):
    eager = {"logit_bias": {EOS: 1e30}, "max_tokens": 5}
    ended = reply(llm, **eager)
    assert (ended.token_ids, ended.text, ended.finish_reason) == ([EOS], "", "stop")
    assert reply(llm, min_tokens=3, **eager).token_ids.index(EOS) == 3
    assert reply(llm, ignore_eos=True, **eager).token_ids == [EOS] * 5
    assert reply(llm, ignore_eos=True, stop_token_ids=[EOS], **eager).stop_reason == EOS


def test_logprobs_of_a_reply_equal_those_of_the_same_tokens_as_a_prompt(llm, tokenizer):
    drawn = reply(llm, temperature=1, seed=3, logprobs=2, max_tokens=6)
    ids = tokenizer.encode(PROMPT) + drawn.token_ids
    (scored,) = llm.generate(
        {"prompt_token_ids": ids}, SamplingParams(max_tokens=0, prompt_logprobs=2, n=2)
    )
    assert [(c.token_ids, c.finish_reason) for c in scored.outputs] == [([], "length")] * 2
    assert (len(scored.prompt_logprobs), scored.prompt_logprobs[0]) == (len(ids), None)
    assert scored.prompt_logprobs[-6:] == drawn.logprobs
    for token_id, position in zip(drawn.token_ids, drawn.logprobs, strict=True):
        assert next(iter(position)) == token_id
        assert {entry.rank for entry in position.values()} == {1, 2, position[token_id].rank}
        assert position[token_id].decoded_token == tokenizer.decode(token_id)


def test_detokenize_off_gives_ids_only(llm):
    bare = reply(llm, detokenize=False, logprobs=0)
    assert (bare.text, bare.token_ids) == ("", reply(llm).token_ids)
    assert bare.logprobs[0][bare.token_ids[0]].decoded_token is None


def test_the_prefix_cache_is_reported_and_kept_apart_by_salt(llm):
    def cached(salt):
        prompt = {"prompt_token_ids": range(500, 540), "cache_salt": salt}
        return llm.generate(prompt, SamplingParams(max_tokens=1))[0].num_cached_tokens

    assert [cached(salt) for salt in "aab"] == [0, 32, 0]
    llm.reset_prefix_cache()
    assert cached("a") == 0


@pytest.mark.parametrize("max_tokens", [None, 10**30])
def test_a_reply_ends_with_the_context(llm, max_tokens):
    prompt = {"prompt_token_ids": [300] * 125}
    choice = reply(llm, prompt, max_tokens=max_tokens, min_tokens=50)
    assert (len(choice.token_ids), choice.finish_reason) == (3, "length")


@pytest.mark.parametrize(("keep", "max_tokens", "kept"), [(5, 2, 5), (-1, 8, 120), (-1, 0, 128)])
def test_truncation_keeps_the_end_of_the_prompt(llm, keep, max_tokens, kept):
    params = SamplingParams(truncate_prompt_tokens=keep, max_tokens=max_tokens)
    (output,) = llm.generate({"prompt_token_ids": range(1000)}, params)
    assert output.prompt_token_ids == list(range(1000 - kept, 1000))


def test_a_request_larger_than_the_cache_is_refused_and_the_next_served(tiny_model):
    prompt = {"prompt_token_ids": [300] * 10}
    with LLM(tiny_model, kv_cache_memory_bytes=40_000) as llm:
        room = llm.config.scheduler.max_request_len - 10
        with pytest.raises(InvalidRequestError, match=f"KV cache .* at most {room + 10} tokens"):
            reply(llm, prompt, max_tokens=room + 1)
        with pytest.raises(InvalidRequestError, match="KV cache"):
            reply(llm, {"prompt_token_ids": [300] * (room + 10)}, max_tokens=None)
        assert len(reply(llm, prompt, max_tokens=None, ignore_eos=True).token_ids) == room


@pytest.mark.parametrize(
    ("prompt", "settings", "cause"),
    [
        ("", {}, "empty"),
        ({"prompt_token_ids": []}, {}, "empty"),
        ("a\udc80", {}, r"surrogate U\+DC80"),
        (b"bytes", {}, "a prompt is a string"),
        (5, {}, "prompt_token_ids"),
        ({"prompt": 5}, {}, "must be a string"),
        ({"prompt": "a", "multi_modal_data": {"audio": 1}}, {}, "multi_modal_data"),
        ({"prompt": "a", "cache_salt": "\ud800"}, {}, "cache_salt"),
        ({"prompt_token_ids": [1, 49152]}, {}, "49152"),
        ({"prompt_token_ids": [-1]}, {}, "-1"),
        ({"prompt_token_ids": [1.0]}, {}, "integer"),
        ({"prompt_token_ids": [[1]]}, {}, "integer"),
        (" a" * 129, {"max_tokens": 0}, "128 tokens.*129 tokens"),
        (" a" * 128, {}, "no room for a reply"),
        ("a", {"logit_bias": {49152: 1}}, "logit_bias"),
        ("a", {"stop_token_ids": [-5]}, "stop_token_ids"),
        ("a", {"allowed_token_ids": [2**40]}, "allowed_token_ids"),
        ("a", {"logprobs": 21}, "max_logprobs"),
        ("a", {"prompt_logprobs": -1}, "max_logprobs"),
    ],
)
def test_one_bad_prompt_refuses_the_call_before_any_work(llm, monkeypatch, prompt, settings, cause):
    monkeypatch.setattr(EngineCore, "add", lambda *_: pytest.fail("a request was queued"))
    with pytest.raises(InvalidRequestError, match=rf"prompt 1: .*{cause}|{cause}.*\(prompt 1\)"):
        llm.generate([PROMPT, prompt], [GREEDY, SamplingParams(**settings)])


def test_bad_arguments_are_refused_by_name(llm, tiny_model):
    changed = SamplingParams()
    changed.temperature = -1
    for arguments, cause in [
        ({"sampling_params": changed}, "temperature"),
        ({"sampling_params": {"temperature": 0}}, "must be a SamplingParams"),
        ({"sampling_params": [GREEDY] * 2}, "one item per prompt"),
        ({"priority": [1, 2]}, "one item per prompt"),
        ({"priority": [1]}, "scheduling_policy"),
    ]:
        with pytest.raises(InvalidRequestError, match=cause):
            llm.generate(PROMPT, **arguments)
    with pytest.raises(ConfigError, match="did you mean 'max_model_len'"):
        LLM(tiny_model, max_model_length=5)


def test_priority_decides_who_runs_first(tiny_model):
    prompts = [{"prompt_token_ids": range(500, 520)}] * 2
    with LLM(tiny_model, scheduling_policy="priority", max_num_seqs=1) as llm:
        outputs = llm.generate(prompts, GREEDY, priority=[5, -5])
    assert [output.num_cached_tokens for output in outputs] == [19, 0]


def test_token_lists_bind_every_choice(llm):
    (output,) = llm.generate(PROMPT, SamplingParams(n=2, allowed_token_ids=[700, 701], seed=0))
    assert [set(choice.token_ids) for choice in output.outputs] == [{700, 701}] * 2
    (river,) = llm.get_tokenizer().encode(" river")
    assert reply(llm, logit_bias={river: 100}).token_ids[0] == river
    assert river not in reply(llm, logit_bias={river: 100}, bad_words=["river"]).token_ids


@pytest.mark.parametrize(
    "settings",
    [
        {"stop": [":", "}"]},
        {"min_tokens": 60},
        {"stop_token_ids": [900], "logit_bias": {900: 100}, "include_stop_str_in_output": True},
    ],
)
def test_stop_means_valid_structured_output(llm, settings):
    schema = {
        "type": "object",
        "properties": {"ok": {"type": "boolean"}},
        "required": ["ok"],
        "additionalProperties": False,
    }
    structure = StructuredOutputsParams(json=schema)
    choice = reply(llm, structured_outputs=structure, max_tokens=100, **settings)
    assert choice.finish_reason == "stop"
    assert json.loads(choice.text) in ({"ok": True}, {"ok": False})


def test_ignore_eos_pads_a_finished_structure(llm):
    structure = StructuredOutputsParams(choice=["yes"])
    choice = reply(llm, structured_outputs=structure, ignore_eos=True)
    assert (choice.text, choice.token_ids[-1], choice.finish_reason) == ("yes", EOS, "length")


def test_a_dead_end_fails_only_its_own_request(llm, tokenizer):
    stuck = SamplingParams(
        structured_outputs=StructuredOutputsParams(regex="ab"),
        allowed_token_ids=tokenizer.encode("a"),
    )
    failed, served = (output.outputs[0] for output in llm.generate([PROMPT] * 2, [stuck, GREEDY]))
    assert (failed.text, failed.finish_reason) == ("a", "error")
    assert "allowed_token_ids" in failed.stop_reason
    assert served == reply(llm)


def test_threads_share_one_llm(llm):
    def draw(seed):
        return reply(llm, temperature=1, seed=seed)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(draw, range(8))) == list(map(draw, range(8)))


def test_an_interrupt_within_a_step_leaves_the_llm_usable(llm, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    expected = reply(llm)
    with monkeypatch.context() as patch:
        patch.setattr(Scheduler, "commit", interrupt)
        with pytest.raises(KeyboardInterrupt):
            llm.generate([PROMPT, "Another"])
    assert reply(llm) == expected


def test_an_interrupt_at_any_line_leaves_the_llm_usable(llm):
    prompts, params = (
        [PROMPT, "Another"],
        SamplingParams(seed=1, max_tokens=2, stop="x", logprobs=0),
    )
    expected = [output.outputs for output in llm.generate(prompts, params)]
    lines = []

    def run(interrupted_at):
        def trace(frame, event, _):
            if event == "line" and llm._needs_reset:
                lines.append((frame.f_code, frame.f_lineno))
                if lines[-1] == interrupted_at:
                    raise KeyboardInterrupt
            return trace

        llm.reset_prefix_cache()
        sys.settrace(trace)
        try:
            llm.generate(prompts, params)
        finally:
            sys.settrace(None)

    run(None)
    # Python itself drops an exception in a generator that is being collected.
    ours = [
        (c, n)
        for c, n in lines
        if "tokenmill" in c.co_filename and not inspect.CO_GENERATOR & c.co_flags
    ]
    for line in list(dict.fromkeys(ours))[::7]:
        with contextlib.suppress(KeyboardInterrupt):
            run(line)
        assert [output.outputs for output in llm.generate(prompts, params)] == expected
        assert llm.stats().num_free_blocks == llm.stats().num_blocks


def test_closing_or_dropping_frees_the_engine_once(tiny_model, monkeypatch):
    closed, close = [], EngineCore.close
    monkeypatch.setattr(EngineCore, "close", lambda it: closed.append(weakref.ref(it)) or close(it))
    gc.disable()
    try:
        with LLM(tiny_model) as llm:
            reply(llm)
        with pytest.raises(EngineStoppedError, match="closed"):
            reply(llm)
        llm.close()
        assert len(closed) == 1
        llm = LLM(tiny_model)
        reply(llm, stop="x", structured_outputs=StructuredOutputsParams(regex="a"))
        del llm
        assert [engine() for engine in closed] == [None, None]
    finally:
        gc.enable()


def test_the_progress_bar_is_for_terminals(llm, capsys, monkeypatch):
    llm.generate([PROMPT] * 3, GREEDY)
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    llm.generate([PROMPT] * 3, GREEDY, use_tqdm=False)
    assert capsys.readouterr() == ("", "")
    llm.generate([PROMPT] * 3, GREEDY)
    assert re.search(r"3/3.*output tokens/s", capsys.readouterr().err)


def test_the_fingerprint_follows_the_arithmetic(llm, tiny_model):
    with LLM(tiny_model, max_num_seqs=2) as same, LLM(tiny_model, quantization="int8") as other:
        assert llm.fingerprint == same.fingerprint != other.fingerprint


def test_numpy_integers_and_paths_act_as_plain_values(tiny_model, tmp_path):
    (tmp_path / "chat.jinja").write_text("{{ 'a b c d' }}")
    sizes = {"max_model_len": np.uint16(2048), "max_num_seqs": np.uint8(200)}
    with LLM(tiny_model, chat_template=tmp_path / "chat.jinja", **sizes) as llm:
        params = SamplingParams(truncate_prompt_tokens=np.uint32(2), max_tokens=np.int8(1))
        (output,) = llm.chat([{"role": "user", "content": ""}], params)
    assert output.prompt_token_ids == llm.get_tokenizer().encode(" c d")
    assert type(llm.model_config.max_model_len) is int


@pytest.mark.parametrize(
    "options", [{"chat_template": "{{ 1 }}"}, {"override_generation_config": {"top_k": 3}}]
)
def test_the_fingerprint_follows_what_a_request_leaves_unsaid(llm, tiny_model, options):
    with LLM(tiny_model, **options) as other:
        assert other.fingerprint != llm.fingerprint
