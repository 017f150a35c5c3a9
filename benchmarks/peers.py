"""Where the peers' programs and models are."""

import os
import re
import shlex
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from benchmarks.job import Engine, Width
from tokenmill.errors import ConfigError

_GGUF = {"16-bit": "f16.gguf", "int8": "q8_0.gguf", "int4": "q4_0.gguf"}
_OPENVINO = {"16-bit": "ov-fp16", "int8": "ov-int8", "int4": "ov-int4"}


@dataclass(frozen=True)
class Peers:
    """The folder that `setup_peers.sh` filled. Asking for something that it lacks is an error."""

    folder: Path

    def python(self) -> Path:
        return self._existing("env/bin/python")

    def model(self, source: str, engine: Engine, width: Width) -> Path:
        """`source`, as it was converted for `engine`. Its own folder may hold the result."""
        name = (_OPENVINO if engine == "openvino" else _GGUF)[width]
        if (own := Path(source, name)).exists():
            return own.absolute()
        label = self.folder / "model.txt"
        if label.exists() and (converted := label.read_text().strip()) != source:
            raise ConfigError(f"{self.folder} holds {converted}, but --model is {source}")
        return self._existing(name)

    def _existing(self, name: str) -> Path:
        if not (path := self.folder.absolute() / name).exists():
            raise ConfigError(f"{path} is missing; run benchmarks/setup_peers.sh")
        return path


def compile_ik_bridge(build: Path, folder: Path) -> Path:
    """Compile `engines/ik_bridge.cpp` into `folder`, for a CMake build of ik_llama.cpp."""
    build = build.absolute()
    cache, library = build / "CMakeCache.txt", build / "src" / "libllama.so"
    if missing := _missing([cache, library]):
        raise ConfigError(
            f"{missing} is missing; --ik takes the folder in which CMake has built "
            "ik_llama.cpp's target `llama`, with shared libraries"
        )
    home = re.search(r"(?m)^CMAKE_HOME_DIRECTORY:\w+=(.+)", cache.read_text())
    source = Path(home[1]) if home else build.parent
    if missing := _missing([source / "include" / "llama.h"]):
        raise ConfigError(f"{missing} is missing; the build in {build} needs its source")

    bridge = folder / "ik_bridge.so"
    command = [
        *shlex.split(os.environ.get("CXX", "c++")),
        *("-std=c++17", "-O1", "-shared", "-fPIC", f"-o{bridge}"),
        *(f"-I{source}/include", f"-I{source}/ggml/include", f"-Wl,-rpath,{library.parent}"),
        *(str(Path(__file__).with_name("engines") / "ik_bridge.cpp"), str(library)),
    ]
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise ConfigError(f"--ik needs a C++ compiler, which CXX may name: {error}") from None
    if result.returncode:
        raise ConfigError(f"ik_bridge.cpp does not compile for {source}:\n{result.stderr[:2000]}")
    return bridge


def _missing(paths: Iterable[Path]) -> Path | None:
    return next((path for path in paths if not path.is_file()), None)
