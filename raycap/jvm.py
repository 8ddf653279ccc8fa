"""Java programs: fetching their jars, and running them under a time limit.

CoreNLP is GPL, so no jar is bundled. A program that fails or hangs raises an error that quotes
its log.
"""

import contextlib
import os
import re
import shutil
import subprocess
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO

from platformdirs import user_cache_path

from raycap.errors import RaycapError
from raycap.progress import say

_CORENLP = "edu.stanford.nlp:stanford-corenlp"
_ASM = ("asm", "asm-analysis", "asm-commons", "asm-tree", "asm-util")

# The jars that each `raycap fetch NAME` downloads, as group:artifact:version[:classifier].
BUNDLES = {
    "corenlp": [f"{_CORENLP}:4.5.10", f"{_CORENLP}:4.5.10:models"],
    "corenlp-sr": [f"{_CORENLP}:4.5.10{part}" for part in ("", ":models", ":models-english")],
    # SPICE matches the dependency labels of 3.6.0, and writes its results with a JavaScript
    # engine that Java 15 dropped.
    "spice": [
        f"{_CORENLP}:3.6.0",
        f"{_CORENLP}:3.6.0:models",
        "org.openjdk.nashorn:nashorn-core:15.4",
        *(f"org.ow2.asm:{name}:9.7" for name in _ASM),
    ],
}
_JAVA = [
    "java",
    "-Dfile.encoding=UTF-8",
    # A comma-decimal locale would change how METEOR prints and reads its numbers.
    "-Duser.language=en",
    "-Duser.country=US",
    # The default collector takes a thread for each core, which Ray has given to others.
    "-XX:+UseSerialGC",
    "-XX:-UsePerfData",
]
_CHUNK = 1 << 16
_LONGEST_WAIT = 2_000_000  # In seconds. poll() counts milliseconds in 31 bits.


def jars_folder() -> Path:
    named = os.environ.get("RAYCAP_JARS")
    return Path(named).expanduser().absolute() if named else user_cache_path("raycap") / "jars"


def require_jars(bundle: str) -> list[Path]:
    jars = list(map(_jar_path, BUNDLES[bundle]))
    if missing := [jar for jar in jars if not jar.is_file()]:
        raise RaycapError(f"{missing[0]} is missing. Run `raycap fetch {bundle}`.")
    return jars


def fetch_jars(bundle: str) -> None:
    for coordinates in BUNDLES[bundle]:
        if not _jar_path(coordinates).is_file():
            say(f"fetch: downloading {coordinates}")
            _download(coordinates)


def _jar_path(coordinates: str) -> Path:
    return jars_folder() / ("-".join(coordinates.split(":")[1:]) + ".jar")


def _download(coordinates: str) -> None:
    from jgo.maven import MavenContext

    group, artifact, version, *classifier = coordinates.split(":")
    try:
        jars_folder().mkdir(parents=True, exist_ok=True)
        # jgo checks the published SHA-1, but writes in place: a partial file would look whole.
        with tempfile.TemporaryDirectory(prefix=".", dir=jars_folder()) as staging:
            maven = MavenContext(repo_cache=Path(staging), local_repos=[], timeout=120)
            component = maven.project(group, artifact).at_version(version)
            component.artifact(*classifier).resolve().replace(_jar_path(coordinates))
    except (OSError, RuntimeError, ValueError) as error:
        raise RaycapError(
            f"Cannot download {coordinates} into {jars_folder()}: {error}\nCheck the network, or "
            "copy that folder from a machine where `raycap fetch` has run."
        ) from error


class JavaTimeout(RaycapError):
    """A program ran past its time limit."""


def require_java(tool: str) -> int:
    """Return Java's major version, or raise if there is no Java."""
    if shutil.which("java"):
        # macOS has a stub called `java`, which fails if no runtime is installed.
        done = subprocess.run(["java", "-version"], capture_output=True, check=False)
        if done.returncode == 0 and (found := re.search(rb'version "(?:1\.)?(\d+)', done.stderr)):
            return int(found[1])
    raise RaycapError(
        f"{tool} needs Java. Install a Java runtime, such as Debian's default-jre-headless."
    )


def class_path(jars: Iterable[Path]) -> list[str]:
    return ["-cp", os.pathsep.join(map(str, jars))]


def run_java(tool: str, arguments: list[str], seconds: float, stdin: bytes = b"") -> bytes:
    """Run a program to its end with `stdin` as input, and return its standard output."""
    require_java(tool)
    timeout = seconds if seconds < _LONGEST_WAIT else None
    try:
        done = subprocess.run(
            [*_JAVA, *arguments], input=stdin, capture_output=True, timeout=timeout, check=False
        )
    except subprocess.TimeoutExpired:
        raise JavaTimeout(f"{tool} was stopped at its time limit.") from None
    if done.returncode:
        raise _crash_error(tool, done.stderr or done.stdout)
    return done.stdout


class JavaProcess:
    """A running program that reads a whole line and then answers it.

    It exits with us, as its input closes.
    """

    def __init__(self, tool: str, arguments: list[str]) -> None:
        require_java(tool)
        self._tool = tool
        # A file, as a pipe that nobody reads would fill up and block the program.
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(
            [*_JAVA, *arguments], bufsize=0, stdin=pipe, stdout=pipe, stderr=self._log
        )
        self.close = weakref.finalize(self, _kill, self._process, self._log)

    def query(self, line: str, is_complete: Callable[[bytes], bool], seconds: float) -> str:
        """Send a line, and read until the answer is complete."""
        assert self._process.stdin and self._process.stdout
        deadline = time.monotonic() + seconds
        timer = threading.Timer(seconds, self._process.kill)
        timer.start()
        try:
            with contextlib.suppress(BrokenPipeError):  # The program died. Its log will say why.
                self._process.stdin.write(f"{line}\n".encode(errors="replace"))
            answer = b""
            while chunk := self._process.stdout.read(_CHUNK):
                answer += chunk
                if is_complete(answer):
                    self._log.truncate(0)
                    return answer.decode(errors="replace")
        finally:
            timer.cancel()
        if time.monotonic() >= deadline:
            raise JavaTimeout(f"{self._tool} was stopped at its time limit.")
        self._log.seek(0)
        raise _crash_error(self._tool, self._log.read() or answer)


def _kill(process: subprocess.Popen[bytes], log: IO[bytes]) -> None:
    with process, log:
        process.kill()


def _crash_error(tool: str, log: bytes) -> RaycapError:
    lines = [line.strip() for line in log.decode(errors="replace").splitlines() if line.strip()]
    causes = [line for line in lines if re.search(r"Exception|Error", line)] or lines
    cause = causes[-1][:300] if causes else "it printed nothing, as when memory runs out"
    return RaycapError(f"{tool} stopped: {cause}")
