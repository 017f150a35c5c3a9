"""The rule for vLLM's options, as keywords. `tests/cli/test_flags.py` has them as flags."""

import argparse
import dataclasses
import re
from pathlib import Path

import pytest

from tokenmill import AsyncEngineArgs, EngineArgs
from tokenmill.config.screening import Accepted, Refused, Renamed, screen
from tokenmill.config.vllm_options import BATCH_RULES, ENGINE_RULES, SERVE_RULES, SHORT_FLAGS
from tokenmill.errors import ConfigError
from tokenmill.server.options import ServerOptions

OWN = {field.name for field in dataclasses.fields(EngineArgs)}
SERVER = {field.name for field in dataclasses.fields(ServerOptions)}
PAGE = (Path(__file__).parents[2] / "docs" / "from-vllm.md").read_text("utf-8")
NGRAM = {"model": "[ngram]", "num_speculative_tokens": 3, "prompt_lookup_max": 4}


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"task": "embed"}, {"runner": "pooling"}),
        ({"task": "generate", "runner": "auto"}, {"runner": "generate"}),
        ({"convert": "embed", "runner": "pooling"}, {"runner": "pooling"}),
        ({"max_model_len": "auto"}, {"max_model_len": -1}),
        ({"quantization": "AWQ"}, {"quantization": "awq"}),
        ({"quantization": "gptq_marlin"}, {"quantization": "gptq"}),
        ({"quantization": "modelopt_fp4"}, {"quantization": "modelopt"}),
        (
            {"rope_theta": 1e6, "hf_overrides": {"a": 1}},
            {"hf_overrides": {"a": 1, "rope_theta": 1e6}},
        ),
        ({"worker_use_ray": True}, {"distributed_executor_backend": "ray"}),
        (
            {
                "speculative_model": "[ngram]",
                "num_speculative_tokens": 3,
                "ngram_prompt_lookup_max": 4,
            },
            {"speculative_config": NGRAM},
        ),
        (
            {"cudagraph_capture_sizes": [1, 2], "compilation_config": {"level": 3}},
            {"compilation_config": {"mode": 3, "cudagraph_capture_sizes": [1, 2]}},
        ),
    ],
)
def test_another_spelling_is_honoured_without_a_word(theirs, ours, caplog):
    args = EngineArgs("m", **theirs)
    assert {name: getattr(args, name) for name in ours} == ours
    assert args == dataclasses.replace(args) == EngineArgs("m", **ours)
    assert caplog.messages == []


def test_a_torch_dtype_is_its_name():
    import torch

    for dtype, name in {torch.half: "float16", torch.bfloat16: "bfloat16"}.items():
        assert EngineArgs("m", dtype=dtype).dtype == name
    with pytest.raises(ConfigError, match=r"dtype must be one of .* got torch\.int8"):
        EngineArgs("m", dtype=torch.int8)


def test_one_line_names_all_that_are_accepted_without_effect(caplog):
    idle = {
        "trust_remote_code": True,
        "swap_space": 4,
        "block_size": 32,
        "engine_use_ray": False,
        "tokenizer_mode": "auto",
        "load_format": "pt",
        "enable_prefix_caching": None,
        "enable_prompt_embeds": False,
        "logits_processors": [],
        "speculative_model": None,
        "disable_log_stats": True,
        "data_parallel_size_local": 2,
        "compilation_config": {"custom_ops": ["all"]},
        "structured_outputs_config": {"backend": "xgrammar", "disable_any_whitespace": False},
    }
    args = AsyncEngineArgs("m", data_parallel_size=2, **idle)
    assert args == EngineArgs("m", data_parallel_size=2)
    (line,) = caplog.messages
    assert [name for name in idle if name not in line] == []
    assert "trust_remote_code (a checkpoint's code never runs)" in line


def test_one_error_names_all_that_are_refused_or_unknown(caplog):
    with pytest.raises(ConfigError) as caught:
        EngineArgs(
            "m",
            swap_space=4,
            quantization="bitsandbytes",
            load_format="tensorizer",
            data_parallel_size=4,
            data_parallel_size_local=2,
            data_parallel_rank=0,
            speculative_config={"method": "medusa"},
            structured_outputs_config={"disable_any_whitespace": True},
            task="embed",
            runner="generate",
            max_model_length=5,
            frobnicate=None,
        )
    for part in (
        "quantization=bitsandbytes is refused: load the 16-bit model",
        "load_format=tensorizer is refused: save the model as safetensors",
        "data_parallel_size_local, data_parallel_rank=0 are refused: one command starts",
        "speculative_config.method=medusa is refused",
        "structured_outputs_config.disable_any_whitespace is refused",
        "task=embed is refused: runner is given too",
        "'max_model_length' is not an option that tokenmill supports; did you mean 'max_model_len'",
        "'frobnicate' is not an option",
    ):
        assert part in str(caught.value)
    assert "swap_space" not in str(caught.value)
    assert caplog.messages == []


def test_an_option_that_we_gain_is_honoured_whatever_the_table_says():
    given = {"enable_prompt_embeds": True, "block_size": 32}
    assert screen(given, set(given), ENGINE_RULES) == given


@pytest.mark.parametrize("rules", [ENGINE_RULES, SERVE_RULES, BATCH_RULES])
def test_every_row_can_be_reached(rules):
    keys = [key for key, _, _ in rules.rows]
    assert len(keys) == len(set(keys))
    known = {*OWN, *SERVER, *rules.arities}
    targets = [verdict.name for _, verdict, _ in rules.rows if isinstance(verdict, Renamed)]
    assert {re.split("[.=]", key)[0] for key in [*keys, *targets]} <= known
    assert all(key == key.lower() for key in keys)
    assert set(SHORT_FLAGS.values()) <= {*OWN, *SERVE_RULES.arities}


def documented(heading):
    """The keys in the first column of the table under a heading."""
    section = PAGE.partition(f"### {heading}\n")[2].partition("\n#")[0]
    cells = re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)
    return {key for cell in cells for key in re.findall("`(.*?)`", cell)}


def in_table(kind):
    """Less the rows that an option of ours overrides."""
    rows = [row for row in SERVE_RULES.rows if row[0] not in OWN | SERVER]
    rows += [row for row in BATCH_RULES.rows if row not in SERVE_RULES.rows]
    return {key for key, verdict, _ in rows if isinstance(verdict, kind)}


def test_the_manual_agrees_with_the_table():
    assert documented("Honoured under another name") == in_table(Renamed)
    assert documented("Refused") == in_table(Refused)
    assert len(documented("Accepted")) > 20
    assert documented("Accepted") - in_table(Accepted) - SERVER == set()


def test_a_scripts_own_parser_gets_the_flags(caplog):
    parser = EngineArgs.add_cli_args(argparse.ArgumentParser())
    parser.set_defaults(model="m", enforce_eager=True)
    assert EngineArgs(**vars(parser.parse_args([]))) == EngineArgs("m", enforce_eager=True)
    assert caplog.messages == []

    parser.add_argument("--max-tokens", type=int)
    parser.add_argument("--num-speculative-tokens", type=int)
    words = "--max-tokens 3 -tp 2 --max_model_len auto --revision 1.10 --no-enforce-eager "
    words += '--kv-cache-memory-bytes 50MB --trust-remote-code --task embed -cc {"mode":3}'
    assert EngineArgs.from_cli_args(parser.parse_args(words.split())) == EngineArgs(
        "m",
        tensor_parallel_size=2,
        max_model_len=-1,
        revision="1.10",
        kv_cache_memory_bytes=50_000_000,
        runner="pooling",
        compilation_config={"mode": 3},
    )
    assert "trust_remote_code" in caplog.text


def test_flags_that_a_script_has_already_stay_its_own():
    parser = argparse.ArgumentParser()
    parser.add_argument("--backend", default="hf")
    parser.add_argument("--task", default="summary")
    parser.add_argument("-n", type=int)
    args = EngineArgs.add_cli_args(parser).parse_args(["-n", "4", "-tp", "2"])
    assert (args.backend, args.task, args.n, args.tensor_parallel_size) == ("hf", "summary", 4, 2)
