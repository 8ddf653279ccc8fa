"""pycocoevalcap's Java programs: the PTB tokenizer, METEOR 1.5 and SPICE.

Its own wrappers write into its package, hang when Java fails, download over plain HTTP, and cannot
run SPICE on Java 15 or later.
"""

import json
import os
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

import numpy as np
from platformdirs import user_cache_path

from raycap.errors import RaycapError
from raycap.jvm import JavaTimeout, class_path, require_jars, require_java, run_java
from raycap.metrics.scorer import References, Words
from raycap.progress import say
from raycap.text.tokens import normalise

# PTB takes a whole clause of Chinese or Japanese for one word. In the other scripts it drops some
# vowel signs, and breaks words where they stood.
_UNSUITED = re.compile(
    "[\u3040-\u30ff\u31f0-\u31ff\uff66-\uff9f"  # Kana
    "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"  # Han
    "\u0a00-\u0a7f\u0b00-\u0b7f\u0c80-\u0dff"  # Gurmukhi, Odia, Kannada, Malayalam, Sinhala
    "\u0f00-\u109f\u1780-\u17ff]"  # Tibetan, Burmese, Khmer
)

# METEOR's values for English: exact, stem, synonym and paraphrase matches, then α, β, γ and δ.
_MATCH_WEIGHTS = (1.0, 0.6, 0.8, 0.6)
_RECALL_WEIGHT, _PENALTY_POWER, _PENALTY, _CONTENT_WEIGHT = 0.85, 0.2, 0.6, 0.75

# The name of each SPICE score, and the jar's category and measure for it.
_SPICE_PARTS = {
    "SPICE": ("All", "f"),
    "precision": ("All", "pr"),
    "recall": ("All", "re"),
    **{name.lower(): (name, "f") for name in ("Object", "Relation", "Attribute")},
    **{name.lower(): (name, "f") for name in ("Size", "Color", "Cardinality")},
}
_MAX_THREADS = 8
_LONGEST_CACHE_KEY = 500  # LMDB's limit is 511 bytes.
# SPICE's parse cache uses reflection on these packages, which Java 9+ must be told to open.
_OPENED = ("nio", "lang", "math", "util", "util.concurrent", "net", "text")


def _package_folder(tool: str) -> Path:
    return Path(str(resources.files("pycocoevalcap").joinpath(tool)))


def suits_ptb(texts: Sequence[str]) -> bool:
    """Whether at least half of the texts are wholly in scripts that PTB can tokenise."""
    return 2 * sum(not x.isascii() and bool(_UNSUITED.search(x)) for x in texts) <= len(texts)


def ptb_tokenize(texts: Sequence[str], seconds: float) -> list[list[str]]:
    """A text that is mostly in a script that PTB cannot tokenise gets raycap's own tokens."""
    from pycocoevalcap.tokenizer.ptbtokenizer import PUNCTUATIONS, STANFORD_CORENLP_3_4_1_JAR

    jars = class_path([_package_folder("tokenizer") / STANFORD_CORENLP_3_4_1_JAR])
    program = ["edu.stanford.nlp.process.PTBTokenizer", "-preserveLines", "-lowerCase"]
    # Any kind of line break inside a caption would shift all the captions after it.
    lines = "".join(" ".join(text.split()) + "\n" for text in texts).encode(errors="replace")
    # Without a limit, Java lets its garbage grow with the machine's memory.
    printed = run_java("The PTB tokenizer", ["-Xmx256M", *jars, *program], seconds, lines)
    tokenized = printed.decode(errors="replace").split("\n")[: len(texts)]
    if len(tokenized) != len(texts):
        raise RaycapError(f"The PTB tokenizer gave {len(tokenized)} lines for {len(texts)}.")
    dropped = set(PUNCTUATIONS)
    return [
        normalise(text)
        if _is_mostly_unsuited(text)
        else [sys.intern(word) for word in line.split() if word not in dropped]
        for text, line in zip(texts, tokenized, strict=True)
    ]


def _is_mostly_unsuited(text: str) -> bool:
    """An English caption that quotes a sign stays with PTB, as in published scores."""
    return not text.isascii() and 2 * len(_UNSUITED.findall(text)) > sum(map(str.isalpha, text))


def meteor_counts(
    candidates: Sequence[Words], references: References, seconds: float
) -> np.ndarray:
    """For each image, the counts that `meteor_from_counts` needs. The jar takes 30 s to start."""
    require_java("METEOR")
    requests = []
    for candidate, group in zip(candidates, references, strict=True):
        texts = [" ".join(words).replace("|||", "") for words in [*group, candidate]]
        requests.append(" ||| ".join(["SCORE", *texts]) + "\n")
    jar = _package_folder("meteor") / "meteor-1.5.jar"
    say("score: METEOR")
    with tempfile.TemporaryDirectory() as folder:
        # METEOR looks for its tables beside its jar, by a URL that breaks on spaces in the path.
        copy = shutil.copy(jar, folder)
        Path(folder, "data").symlink_to(jar.parent / "data")
        arguments = ["-Xmx2G", "-jar", copy, "-", "-", "-stdio", "-l", "en", "-norm"]
        printed = run_java("METEOR", arguments, seconds, "".join(requests).encode(errors="replace"))
    try:
        rows = np.array(printed.split(), float).reshape(len(requests), 23)
    except ValueError as error:
        raise RaycapError(f"METEOR printed no score: {error}") from error
    # A perfect match counts as no chunk at all.
    rows[(rows[:, 20] == 1) & (rows[:, 21:] == rows[:, :2]).all(1), 20] = 0
    return rows


def meteor_from_counts(sums: np.ndarray) -> np.ndarray:
    """METEOR from summed counts [..., 23], in the jar's order of operations, so it rounds alike.

    Counts come in pairs, for candidate and reference: words, function words, then content and
    function matches of each kind. The chunks and a pair of matched words end the row.
    """
    words, function_words = sums[..., 0:2], sums[..., 2:4]
    length = _CONTENT_WEIGHT * (words - function_words) + (1 - _CONTENT_WEIGHT) * function_words
    matched = np.zeros(words.shape)
    for first, share in ((4, _CONTENT_WEIGHT), (6, 1 - _CONTENT_WEIGHT)):
        for start, weight in zip(range(first, 20, 4), _MATCH_WEIGHTS, strict=True):
            matched += sums[..., start : start + 2] * weight * share
    with np.errstate(divide="ignore", invalid="ignore"):  # Without a match, the score is 0.
        precision, recall = np.moveaxis(matched / length, -1, 0)
        mean = 1 / ((1 - _RECALL_WEIGHT) / precision + _RECALL_WEIGHT / recall)
        fragmentation = sums[..., 20] / sums[..., 21:].mean(-1)
    return np.asarray(np.nan_to_num(mean * (1 - _PENALTY * fragmentation**_PENALTY_POWER)))


def compute_spice(
    candidates: Sequence[Words], references: References, seconds: float
) -> dict[str, np.ndarray]:
    """SPICE and its parts, for each image. A part is NaN if the references lack such tuples."""
    items = [
        {"image_id": number, "test": " ".join(words), "refs": list(map(" ".join, group))}
        for number, (words, group) in enumerate(zip(candidates, references, strict=True))
    ]
    texts = (" ".join(words) for group in (candidates, *references) for words in group)
    can_cache = all(0 < len(text.encode()) <= _LONGEST_CACHE_KEY for text in texts)
    usable_cpus = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    threads = min(usable_cpus or 1, _MAX_THREADS)
    program = _spice_program(threads)
    say("score: SPICE, which parses about ten new captions a second on each core")
    with tempfile.TemporaryDirectory() as folder:
        given, out = Path(folder, "captions.json"), Path(folder, "scores.json")
        given.write_text(json.dumps(items))
        options = ["-out", str(out), "-subset", "-silent", "-threads", str(threads)]
        _run_spice([*program, str(given), *options], can_cache, seconds)
        if not out.exists():
            raise RaycapError("SPICE stopped without scores.")
        found = sorted(json.loads(out.read_bytes()), key=lambda row: int(row["image_id"]))
    return {
        name: np.array([row["scores"][category][measure] for row in found], float)
        for name, (category, measure) in _SPICE_PARTS.items()
    }


def _spice_program(threads: int) -> list[str]:
    version = require_java("SPICE")
    package = _package_folder("spice")
    # Older Javas have a JavaScript engine of their own.
    fetched = [jar for jar in require_jars("spice") if version >= 15 or "corenlp" in jar.name]
    jars = [package / "spice-1.0.jar", *sorted(package.glob("lib/*.jar")), *fetched]
    opens = [f"--add-opens=java.base/java.{name}=ALL-UNNAMED" for name in _OPENED if version >= 9]
    memory = f"-Xmx{2000 + 500 * threads}M"
    return [memory, *opens, *class_path(jars), "edu.anu.spice.SpiceScorer"]


def _run_spice(command: list[str], can_cache: bool, seconds: float) -> None:
    """Run the jar, with its parse cache if that works: parsing references is most of the time."""
    if can_cache:
        started = time.monotonic()
        cache = user_cache_path("raycap") / "spice"
        try:
            cache.mkdir(parents=True, exist_ok=True)
            run_java("SPICE", [*command, "-cache", str(cache)], seconds)
            return
        except JavaTimeout:
            raise
        except (RaycapError, OSError):  # A read-only home, or no LMDB library for this CPU.
            seconds -= time.monotonic() - started
    run_java("SPICE", command, seconds)
