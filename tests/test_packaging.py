"""The package as users get it: built, installed in a new environment, and run outside the checkout.

The kernels are compiled twice: from the sdist, which gives the wheel, and from the git URL.
"""

import json
import os
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
GENERATE = """
import json, sys, tokenmill
with tokenmill.LLM(sys.argv[1]) as llm:
    params = tokenmill.SamplingParams(temperature=0, max_tokens=16)
    (reply,) = llm.chat([{"role": "user", "content": "What is the capital of France?"}], params)
print(json.dumps([tokenmill.__file__, reply.outputs[0].text]))
"""


def run(*command, cwd, **variables):
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"} | variables
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pip(venv, *arguments):
    return run(venv / "bin/python", "-m", "pip", *arguments, cwd=venv)


def assert_generates(venv, model, home, **variables):
    output = run(venv / "bin/python", "-c", GENERATE, model, cwd=venv, **variables)
    module, text = json.loads(output.splitlines()[-1])
    assert Path(module).is_relative_to(home)
    assert "Paris" in text


BUILT = ".so", ".pyc", ".pyi"
"""What an editable install leaves among the sources."""


def sources(folder):
    paths = (path for path in (ROOT / folder).rglob("*") if path.suffix not in BUILT)
    return {path.relative_to(ROOT).as_posix() for path in paths if path.is_file()}


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    run(sys.executable, "-m", "build", "--sdist", "--outdir", folder, ROOT, cwd=folder)
    (path,) = folder.iterdir()
    return path


@pytest.fixture(scope="module")
def wheel(sdist, tmp_path_factory):
    """Built as `pip install` builds an sdist."""
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-cache-dir", sdist, cwd=folder)
    (path,) = folder.iterdir()
    return path


@pytest.fixture(scope="module")
def venv(wheel, tmp_path_factory):
    """A plain install, with the newest dependencies that the package allows."""
    folder = tmp_path_factory.mktemp("venv")
    run(sys.executable, "-m", "venv", folder, cwd=folder)
    pip(folder, "install", wheel)
    return folder


def test_the_sdist_holds_the_sources_and_nothing_else(sdist):
    with tarfile.open(sdist) as archive:
        names = {member.name.partition("/")[2] for member in archive if member.isfile()}
    top = {"CMakeLists.txt", "LICENSE", "PKG-INFO", "README.md", "pyproject.toml"}
    assert names == top | sources("src") | sources("csrc")


def test_the_wheel_holds_the_package_its_types_and_its_licence(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if not name.endswith("/")}
        about = {name.partition("/")[2]: archive.read(name) for name in names if "-info/" in name}
    assert b"License-Expression: Apache-2.0" in about["METADATA"]
    assert about["licenses/LICENSE"] == (ROOT / "LICENSE").read_bytes()
    assert {"tokenmill/py.typed", "tokenmill/backends/cpu/_native.pyi"} <= names
    files = {f"src/{name}" for name in names if "-info/" not in name}
    (module,) = (name for name in files if name.endswith(".so"))
    assert module.startswith("src/tokenmill/backends/cpu/_native.")
    assert files - {module, "src/tokenmill/backends/cpu/_native.pyi"} == sources("src")


def test_the_plain_install_is_small(venv):
    installed = {entry["name"].lower() for entry in json.loads(pip(venv, "list", "--format=json"))}
    assert "tokenmill" in installed
    assert not installed & {"torch", "transformers"}
    megabytes = int(run("du", "-sk", venv, cwd=venv).split()[0]) * 1024 / 1e6
    print(f"The environment takes {megabytes:.0f} MB.")
    assert megabytes < 300


def test_the_plain_install_generates_text(venv, smol_model):
    assert_generates(venv, smol_model, home=venv)


def test_the_plain_install_has_its_command(venv):
    assert "--max-model-len" in run(venv / "bin/tokenmill", "serve", "--help", cwd=venv)


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="not a git checkout")
def test_the_last_commit_installs_from_a_git_url(venv, smol_model, tmp_path):
    pip(venv, "install", "--no-deps", "--target", tmp_path, f"git+{ROOT.as_uri()}")
    assert_generates(venv, smol_model, home=tmp_path, PYTHONPATH=str(tmp_path))
