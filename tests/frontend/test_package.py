import importlib
import os
import runpy
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import tokenmill
from tests.compat.checkpoint import write_checkpoint
from tokenmill.utils.print_utils import print_embeddings

ROOT = Path(__file__).parents[2]


def modules_after(code):
    command = [sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"]
    return set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())


def test_importing_loads_only_what_is_used():
    assert not modules_after("import tokenmill") & {"numpy", "tokenizers", "asyncio"}
    heavy = {"torch", "transformers", "pydantic", "fastapi", "jinja2", "llguidance", "rich"}
    heavy |= {"xxhash", "tokenmill.speculation.draft_model"}
    assert not modules_after("from tokenmill import *") & heavy
    assert not modules_after("from tokenmill import LLM") & {"asyncio", "PIL", "av"}


def test_a_llama_starts_without_other_families_towers_and_readers(tmp_path):
    model = str(write_checkpoint(tmp_path / "llama"))
    start = f"from tokenmill import LLM; LLM({model!r}, num_threads=1).generate('Hi')"
    modules = {name.removeprefix("tokenmill.") for name in modules_after(start)}

    def within(package):
        return {name.removeprefix(f"{package}.") for name in modules if f"{package}." in name}

    assert within("models.families") == {"llama"}
    assert within("models.mixers") == {"attention", "wide_norm_attention"}
    # These four hold only the types that every family is written against.
    assert within("models.towers") == {"tower", "images"}
    assert within("checkpoints.gguf") == {"architecture", "projector"}
    assert not modules & {"models.pooling", "frontend.speech", "frontend.audio", "grammar.matcher"}


def test_the_import_paths_of_vllm_work():
    from tokenmill import inputs, outputs, pooling_params, sampling_params

    for module in (inputs, outputs, pooling_params, sampling_params):
        for name in module.__all__:
            assert getattr(module, name) is getattr(tokenmill, name)


@pytest.mark.parametrize(
    "path",
    [
        "config",
        "config.kv_transfer",
        "engine.arg_utils",
        "engine.async_llm_engine",
        "entrypoints.llm",
        "v1.engine.async_llm",
    ],
)
def test_deeper_paths_of_vllm_are_aliases(path):
    module = importlib.import_module(f"tokenmill.{path}")
    assert {getattr(module, name) for name in module.__all__} == {
        getattr(tokenmill, name) for name in module.__all__
    }


@pytest.mark.parametrize(
    ("module", "command"), [("api_server", "serve"), ("run_batch", "run-batch")]
)
def test_vllms_older_modules_run_the_commands(module, command, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["python", "--help"])
    runpy.run_module(f"tokenmill.entrypoints.openai.{module}", run_name="__main__")
    assert f"Usage: tokenmill {command}" in capsys.readouterr().out


def test_vllms_helper_prints_the_start_of_a_vector(capsys):
    print_embeddings([0.5] * 9, prefix="A")
    assert capsys.readouterr().out == "A: [0.5, 0.5, 0.5, 0.5, ...] (size=9)\n"


def test_the_version_is_that_of_the_project():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert tokenmill.__version__ == project["version"]


def test_a_users_mypy_catches_mistakes(tmp_path):
    program = tmp_path / "program.py"
    program.write_text(
        "from tokenmill import LLM, AsyncLLM, SamplingParams\n"
        "llm = LLM(model='m', max_model_len=5)\n"
        "text: str = llm.generate(['a'], SamplingParams(stop='b'))[0].outputs[0].text\n"
        "llm.generate([{'prompt_token_ids': [1]}])\n"
        "llm.chat([{'role': 'user', 'content': 'a'}])\n"
        "LLM('m', max_model_length=5)\n"
        "AsyncLLM('m', dtype='int3')\n"
        "SamplingParams(temprature=0)\n"
        "from tokenmill import SamplingParam\n"
    )
    # Without site packages mypy reads only tokenmill itself, which is all that this needs.
    options = ["--no-site-packages", "--ignore-missing-imports", "--follow-imports=silent"]
    report = subprocess.run(
        [sys.executable, "-m", "mypy", *options, program.name],
        cwd=tmp_path,
        env=os.environ | {"MYPYPATH": str(Path(tokenmill.__file__).parents[1])},
        capture_output=True,
        text=True,
    ).stdout
    errors = [line for line in report.splitlines() if ": error:" in line]
    assert [line.split(":")[1] for line in errors] == ["6", "7", "8", "9"], report
    assert "max_model_length" in errors[0]
