"""A script stands in for Java, so that it can misbehave."""

import contextlib
import os

import pytest

from raycap.errors import RaycapError
from raycap.jvm import JavaProcess, JavaTimeout, fetch_jars, require_jars, require_java, run_java


@pytest.fixture
def java(tmp_path, monkeypatch):
    def install(body, version="17.0.2"):
        answer = f"""[ "$1" = -version ] && echo 'openjdk version "{version}"' >&2 && exit"""
        (tmp_path / "java").write_text(f"#!/bin/sh\n{answer}\n{body}\n")
        (tmp_path / "java").chmod(0o755)

    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    return install


def query(pipe, line, seconds=60):
    return pipe.query(line, lambda answer: answer.endswith(b"\n"), seconds)


@pytest.mark.parametrize(("text", "major"), [("1.8.0_402", 8), ("11.0.2", 11), ("25", 25)])
def test_versions(java, text, major):
    java("", text)
    assert require_java("Tool") == major


def test_long_lines_and_a_long_log_block_nothing(java):
    java("head -c 300000 /dev/zero >&2; while read -r line; do echo $line; done")
    with contextlib.closing(JavaProcess("Echo", [])) as pipe:
        assert [query(pipe, "é" * 300_000), query(pipe, "b")] == ["é" * 300_000 + "\n", "b\n"]


def test_a_crash_is_reported_with_its_cause(java):
    java("echo 'java.lang.OutOfMemoryError: heap' >&2; echo ' at Main' >&2; exit 1")
    message = r"Tool stopped: java\.lang\.OutOfMemoryError"
    with pytest.raises(RaycapError, match=message):
        query(JavaProcess("Tool", []), "x" * 300_000)
    with pytest.raises(RaycapError, match=message):
        run_java("Tool", [], 60)


def test_a_hang_ends_at_the_time_limit(java):
    java("exec sleep 600")
    with pytest.raises(JavaTimeout, match="Tool was stopped"):
        query(JavaProcess("Tool", []), "x", seconds=0.1)
    with pytest.raises(JavaTimeout, match="Tool was stopped"):
        run_java("Tool", [], 0.1)


def test_a_cut_download_leaves_no_jar(tmp_path, monkeypatch):
    def cut(artifact):
        (artifact.context.repo_cache / "part.jar").write_bytes(b"half")
        raise ConnectionError("reset")

    monkeypatch.setenv("RAYCAP_JARS", str(tmp_path))
    monkeypatch.setattr("jgo.maven.Artifact.resolve", cut)
    with pytest.raises(RaycapError, match=r"stanford-corenlp:4\.5\.10 .*reset"):
        fetch_jars("corenlp")
    assert not list(tmp_path.iterdir())
    with pytest.raises(RaycapError, match="raycap fetch corenlp"):
        require_jars("corenlp")
