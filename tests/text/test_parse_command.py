"""`raycap parse` on files and pipes as people have them."""

import io
import json
import tracemalloc

import pytest

from raycap.cli.tools import parse
from raycap.errors import RaycapError
from raycap.plaintext import MAX_LINE_LENGTH
from raycap.text.chunker import Chunker


@pytest.fixture(params=["file", "pipe"])
def skeletons(request, tmp_path, monkeypatch, capsys):
    def call(content, **flags):
        (tmp_path / "in").write_bytes(content)
        with io.TextIOWrapper((tmp_path / "in").open("rb")) as stdin:
            monkeypatch.setattr("sys.stdin", stdin)
            parse(tmp_path / "in" if request.param == "file" else None, **flags)
        return [json.loads(line)["skeleton"] for line in capsys.readouterr().out.splitlines()]

    return call


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"])
def test_wide_text_is_read_whole_or_refused_if_cut(skeletons, encoding):
    content = "A red car.\r\nThe dog".encode(encoding)
    assert skeletons(content) == [["car"], ["dog"]]
    with pytest.raises(RaycapError, match=r"ends within a character|UTF-16 that was cut short"):
        skeletons(content[:-1])


def test_a_flag_names_the_encoding(skeletons):
    content = "Собака\n".encode("cp1251") * 9
    assert skeletons(content, encoding="cp1251")[0] == ["собака"]
    with pytest.raises(RaycapError, match="'hex' is no text encoding"):
        skeletons(content, encoding="hex")


@pytest.mark.parametrize("skeletons", ["pipe"], indirect=True)
def test_a_pipe_that_is_not_unicode_needs_that_flag(skeletons):
    with pytest.raises(RaycapError, match="--encoding"):
        skeletons("Собака\n".encode("cp1251") * 9)


def test_a_huge_line_is_refused_before_it_is_parsed(skeletons):
    content = b"a dog\n" + b"a dog " * 200_000
    tracemalloc.start()
    try:
        with pytest.raises(RaycapError, match=":2: the line is over 100,000 characters"):
            skeletons(content)
        assert tracemalloc.get_traced_memory()[1] < 60e6
    finally:
        tracemalloc.stop()


def test_lines_at_the_limit_are_parsed_a_few_at_a_time(skeletons, monkeypatch):
    sizes, real = [], Chunker.parse
    monkeypatch.setattr(Chunker, "parse", lambda self, x: sizes.append(len(x)) or real(self, x))
    assert skeletons((b"dog".ljust(MAX_LINE_LENGTH) + b"\n") * 6) == [["dog"]] * 6
    assert max(sizes) <= 2
