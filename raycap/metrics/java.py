"""pycocoevalcap's Java tools, the PTB tokenizer and METEOR, called as its wrappers call them.

The wrappers themselves write into their package folder and hang when Java fails.
"""

import shutil
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

from raycap.errors import RaycapError
from raycap.metrics.ngrams import Words

# A comma-decimal locale would change how METEOR prints and reads its numbers.
_JAVA = ["java", "-Dfile.encoding=UTF-8", "-Duser.language=en", "-Duser.country=US"]
_SECONDS = 600


def has_java() -> bool:
    if not shutil.which("java"):
        return False
    # macOS has a `java` that only says that there is none.
    return subprocess.run(["java", "-version"], capture_output=True, check=False).returncode == 0


def ptb_tokenize(texts: Sequence[str]) -> list[list[str]]:
    from pycocoevalcap.tokenizer.ptbtokenizer import PUNCTUATIONS, STANFORD_CORENLP_3_4_1_JAR

    jar = _package_file("tokenizer", STANFORD_CORENLP_3_4_1_JAR)
    tool = ["edu.stanford.nlp.process.PTBTokenizer", "-preserveLines", "-lowerCase"]
    # Any kind of line break inside a caption would shift all the captions after it.
    lines = "".join(" ".join(text.split()) + "\n" for text in texts).encode(errors="replace")
    try:
        done = subprocess.run(
            [*_JAVA, "-cp", jar, *tool],
            input=lines,
            capture_output=True,
            timeout=_SECONDS,
            check=True,
        )
    except (OSError, subprocess.SubprocessError) as error:
        raise RaycapError(f"The PTB tokenizer failed: {error}") from error
    tokenized = done.stdout.decode(errors="replace").split("\n")[: len(texts)]
    if len(tokenized) != len(texts):
        raise RaycapError(f"The PTB tokenizer gave {len(tokenized)} lines for {len(texts)}.")
    return [[word for word in line.split() if word not in PUNCTUATIONS] for line in tokenized]


def meteor(candidates: Sequence[Words], references: Sequence[Sequence[Words]]) -> float:
    jar = _package_file("meteor", "meteor-1.5.jar")
    with tempfile.TemporaryDirectory() as folder:
        # METEOR looks for its tables beside its jar, by a URL that breaks on spaces in the path.
        shutil.copy(jar, folder)
        Path(folder, "data").symlink_to(jar.parent / "data")
        command = [*_JAVA, "-Xmx2G", "-jar", jar.name, "-", "-", "-stdio", "-l", "en", "-norm"]
        pipe, quiet = subprocess.PIPE, subprocess.DEVNULL
        with subprocess.Popen(
            command, cwd=folder, stdin=pipe, stdout=pipe, stderr=quiet, encoding="utf-8"
        ) as process:
            limit = threading.Timer(_SECONDS + len(candidates) / 10, process.kill)
            limit.start()
            try:
                return _ask_meteor(process, candidates, references)
            except (OSError, ValueError) as error:
                raise RaycapError("METEOR stopped without a score. It needs 2 GB.") from error
            finally:
                limit.cancel()
                process.kill()


def _ask_meteor(
    process: subprocess.Popen[str],
    candidates: Sequence[Words],
    references: Sequence[Sequence[Words]],
) -> float:
    def ask(fields: list[str], answers: int) -> str:
        assert process.stdin and process.stdout
        print(" ||| ".join(fields), file=process.stdin, flush=True)
        return [process.stdout.readline() for _ in range(answers)][-1].strip()

    statistics = [
        ask(["SCORE", *(" ".join(words).replace("|||", "") for words in [*group, candidate])], 1)
        for candidate, group in zip(candidates, references, strict=True)
    ]
    # A score for each image comes first, and then that of the corpus.
    return float(ask(["EVAL", *statistics], len(statistics) + 1))


def _package_file(*parts: str) -> Path:
    return Path(str(resources.files("pycocoevalcap").joinpath(parts[0])), *parts[1:])
