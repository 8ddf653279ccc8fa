"""Jars by their Maven coordinates, in the user's cache. CoreNLP is GPL, so none is bundled."""

import os
import tempfile
from pathlib import Path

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
