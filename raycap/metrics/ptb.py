"""pycocoevalcap's PTB tokenizer. Its own wrapper writes into the package's folder."""

from collections.abc import Sequence
from importlib import resources
from pathlib import Path

from raycap.errors import RaycapError
from raycap.jvm.runtime import class_path, run_java


def package_folder(tool: str) -> Path:
    return Path(str(resources.files("pycocoevalcap").joinpath(tool)))


def ptb_tokenize(texts: Sequence[str], seconds: float) -> list[list[str]]:
    from pycocoevalcap.tokenizer.ptbtokenizer import PUNCTUATIONS, STANFORD_CORENLP_3_4_1_JAR

    jars = class_path([package_folder("tokenizer") / STANFORD_CORENLP_3_4_1_JAR])
    program = ["edu.stanford.nlp.process.PTBTokenizer", "-preserveLines", "-lowerCase"]
    # Any kind of line break inside a caption would shift all the captions after it.
    lines = "".join(" ".join(text.split()) + "\n" for text in texts).encode(errors="replace")
    printed = run_java("The PTB tokenizer", [*jars, *program], seconds, lines)
    tokenized = printed.decode(errors="replace").split("\n")[: len(texts)]
    if len(tokenized) != len(texts):
        raise RaycapError(f"The PTB tokenizer gave {len(tokenized)} lines for {len(texts)}.")
    return [[word for word in line.split() if word not in PUNCTUATIONS] for line in tokenized]
