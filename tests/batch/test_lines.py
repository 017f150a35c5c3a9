import gzip
import os

import pytest

from tokenmill.batch.lines import BatchError, BatchInput

TEXT = '{"a": "é 😀 \u2028"}\n\n  \n{"b": 2}'


def read(tmp_path, data, max_length=100):
    (tmp_path / "in").write_bytes(data)
    with BatchInput(tmp_path / "in", max_length) as lines:
        count, found = lines.count(), list(lines)
    assert count == len(found)
    return [line[:3] for line in found]


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_a_file_reads_alike_however_it_was_saved(tmp_path, encoding, end):
    first, *_, last = TEXT.split("\n")
    data = TEXT.replace("\n", end).encode(encoding)
    assert read(tmp_path, data) == [(1, first, False), (4, last, False)]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_may_be_concatenated(tmp_path, encoding):
    assert [line[1] for line in read(tmp_path, "{}\n".encode(encoding) * 2)] == ["{}"] * 2


def test_bytes_that_are_not_text_spoil_only_their_line(tmp_path):
    assert [line[1] for line in read(tmp_path, b'"caf\xe9"\n{}')] == ['"caf\udcff"', "{}"]
    cut = "{}\nab".encode("utf-16")[:-1]
    assert [line[1] for line in read(tmp_path, cut)] == ["{}", "a\udcff"]


@pytest.mark.parametrize("length", [9, 10, 11, 21, 22, 1000])
def test_a_line_beyond_the_limit_is_cut_and_the_next_keeps_its_number(tmp_path, length):
    first, second = read(tmp_path, b"x" * length + b"\nnext", max_length=10)
    assert (first, second) == ((1, "x" * min(length, 11), length > 10), (2, "next", False))


@pytest.mark.parametrize(
    ("data", "message"),
    [(gzip.compress(b"{}", mtime=0), "gzip"), (b'[\n  {"a": 1}\n]', "JSON list")],
)
def test_another_kind_of_file_is_refused_as_a_whole(tmp_path, data, message):
    with pytest.raises(BatchError, match=message):
        read(tmp_path, data)


def test_a_pipe_is_read_once(tmp_path):
    reader, writer = os.pipe()
    os.write(writer, b"{}\n")
    os.close(writer)
    with BatchInput(tmp_path / f"/dev/fd/{reader}", 100) as lines:
        assert (lines.count(), list(lines)) == (None, [(1, "{}", False, None)])
    os.close(reader)
