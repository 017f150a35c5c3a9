"""The cores and the memory that this process may use, inside a container too."""

import contextlib
import math
import os
import re
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Machine:
    root: Path = Path("/")
    """Where `proc` and `sys` are."""

    def num_threads(self) -> int:
        """The smaller of the affinity mask and the cgroup quota."""
        affinity = getattr(os, "sched_getaffinity", None)  # Linux only
        limits = [len(affinity(0)) if affinity else os.cpu_count() or 1]
        for group in self._cgroups("cpu"):
            words = _words(group / "cpu.max") or (
                _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
            )
            if len(words) == 2 and all(word.isdigit() for word in words):
                # Rounded down: a thread that is throttled stalls every step.
                limits.append(max(1, math.floor(int(words[0]) / int(words[1]))))
        return min(limits)

    def cores(self) -> tuple[tuple[int, ...], ...]:
        """The affinity mask by NUMA node, with the threads of a physical core side by side.

        Empty where a process cannot choose its cores.
        """
        nodes: dict[int | None, list[tuple[int, int]]] = {}
        for cpu, folder, node in self._cpus():
            siblings = re.match(r"\d+", _read(folder / "topology/thread_siblings_list"))
            nodes.setdefault(node, []).append((int(siblings[0]) if siblings else cpu, cpu))
        return tuple(tuple(cpu for _, cpu in sorted(cpus)) for cpus in nodes.values())

    def numa_nodes(self) -> tuple[int, ...]:
        """Those that have a CPU of the affinity mask."""
        return tuple(sorted({node for _, _, node in self._cpus() if node is not None}))

    def cpu_family(self) -> tuple[str, int]:
        """An x86 CPU's vendor and family, such as ("AuthenticAMD", 25), or ("", 0)."""
        with contextlib.suppress(OSError), (self.root / "proc/cpuinfo").open() as file:
            # The kernel takes long to describe every CPU, and the first will do.
            if found := re.search(r"vendor_id\s*: (\S+)\ncpu family\s*: (\d+)", file.read(256)):
                return found[1], int(found[2])
        return "", 0

    def identity(self) -> str:
        """Equal for processes that see each other in `proc`, and reach each other on loopback."""
        marks = [socket.gethostname(), *_words(self.root / "proc/sys/kernel/random/boot_id")]
        with contextlib.suppress(OSError):
            marks += [str((self.root / "proc/self/ns" / ns).readlink()) for ns in ("net", "pid")]
        return " ".join(marks)

    def available_memory(self) -> int:
        """Bytes that can be taken without swapping or meeting a cgroup limit."""
        kibibytes = _field(self.root / "proc/meminfo", "MemAvailable:")
        physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        limits = [kibibytes * 1024 or physical // 2]
        for group in self._cgroups("memory"):
            for limit_file, usage_file, stat_prefix in (
                ("memory.max", "memory.current", ""),
                ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
            ):
                if limit := _number(group / limit_file):
                    # Usage counts the page cache, which the kernel gives back on demand.
                    cached = sum(
                        _field(group / "memory.stat", f"{stat_prefix}{state}_file")
                        for state in ("active", "inactive")
                    )
                    limits.append(limit - max(0, _number(group / usage_file) - cached))
        return max(0, min(limits))

    def _cpus(self) -> Iterator[tuple[int, Path, int | None]]:
        """Each CPU of the affinity mask, with its folder in `sys` and its NUMA node."""
        affinity = getattr(os, "sched_getaffinity", None)
        for cpu in sorted(affinity(0)) if affinity else ():
            folder = self.root / f"sys/devices/system/cpu/cpu{cpu}"
            links = folder.glob("node[0-9]*")
            yield cpu, folder, next((int(link.name.removeprefix("node")) for link in links), None)

    def _cgroups(self, controller: str) -> Iterator[Path]:
        """Our group and its ancestors, in version 1 and 2 hierarchies; some may not exist."""
        for line in _read(self.root / "proc/self/cgroup").splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                mount = self.root / "sys/fs/cgroup" / (controller if controllers else "")
                group = Path(path.lstrip("/"))
                yield from (mount / ancestor for ancestor in (group, *group.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _words(path: Path) -> list[str]:
    return _read(path).split()


def _number(path: Path) -> int:
    text = _read(path).strip()
    return int(text) if text.isdigit() else 0


def _field(path: Path, name: str) -> int:
    words = _words(path)
    return int(words[words.index(name) + 1]) if name in words else 0
