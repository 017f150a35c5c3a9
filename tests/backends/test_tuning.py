import pytest

from tokenmill.backends.cpu.tuning import count_planes
from tokenmill.config.machine import Machine
from tokenmill.errors import ConfigError


@pytest.mark.parametrize(
    ("cpuinfo", "planes"),
    [
        ("processor\t: 0\nvendor_id\t: AuthenticAMD\ncpu family\t: 23\nmodel\t\t: 49\n", (8, 8)),
        ("processor\t: 0\nvendor_id\t: AuthenticAMD\ncpu family\t: 25\nmodel\t\t: 1\n", (8, 4)),
        ("processor\t: 0\nvendor_id\t: AuthenticAMD\ncpu family\t: 26\nmodel\t\t: 2\n", (1, 1)),
        ("processor\t: 0\nvendor_id\t: GenuineIntel\ncpu family\t: 6\nmodel\t\t: 85\n", (8, 8)),
        ("processor\t: 0\nBogoMIPS\t: 243.75\nCPU implementer\t: 0x41\n", (8, 8)),
        (None, (8, 8)),
    ],
)
def test_planes_follow_the_cpu(tmp_path, monkeypatch, cpuinfo, planes):
    monkeypatch.delenv("TOKENMILL_CPU_PLANES", raising=False)
    if cpuinfo:
        (tmp_path / "proc").mkdir()
        (tmp_path / "proc/cpuinfo").write_text(cpuinfo)
    assert count_planes(Machine(tmp_path)) == planes


def test_a_wrong_number_of_planes_is_refused(monkeypatch):
    monkeypatch.setenv("TOKENMILL_CPU_PLANES", "3")
    with pytest.raises(ConfigError, match="TOKENMILL_CPU_PLANES must be 1, 2, 4 or 8, got '3'"):
        count_planes()
