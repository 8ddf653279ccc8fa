"""Find, check and download stanza's models. Only the download imports stanza, which is slow."""

import hashlib
import importlib.metadata
import json
import os
import runpy
from pathlib import Path

from raycap.errors import RaycapError

PROCESSORS = "tokenize,pos,constituency"


def models_folder(model: str | None) -> Path:
    """The given resources folder, or else the one that stanza itself would use."""
    if named := model or os.environ.get("STANZA_RESOURCES_DIR"):
        return Path(named).expanduser()
    from platformdirs import user_cache_path

    version_file = importlib.metadata.distribution("stanza").locate_file("stanza/_version.py")
    version = runpy.run_path(str(version_file))["__resources_version__"]
    return user_cache_path("stanza", "StanfordNLP", version) / "resources"


def model_files(folder: Path) -> list[Path]:
    """The files that the pipeline loads. Raises if any is missing."""
    index = folder / "resources.json"
    try:
        english = json.loads(index.read_bytes())["en"]
        files = []
        for processor in ("pos", "constituency"):
            package = english["packages"]["default"][processor]
            needs = english[processor][package].get("dependencies", [])
            names = [(processor, package), *((need["model"], need["package"]) for need in needs)]
            files += [folder / "en" / kind / f"{name}.pt" for kind, name in names]
    except OSError as error:
        raise unusable(folder, f"cannot read {index.name} ({error.strerror})") from error
    except (ValueError, KeyError, TypeError) as error:
        raise unusable(folder, f"{index.name} lists no English constituency parser") from error
    for file in files:
        if not file.is_file():
            raise unusable(folder, f"{file.relative_to(folder)} is missing")
    return sorted(set(files))


def models_fingerprint(folder: Path) -> str:
    digest = hashlib.sha256(importlib.metadata.version("stanza").encode())
    for path in model_files(folder):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def unusable(folder: Path, cause: str) -> RaycapError:
    return RaycapError(
        f"No usable stanza models in {folder}: {cause}. "
        "Run `raycap fetch stanza`, or use the chunker, which needs no download."
    )


def fetch_stanza() -> None:
    """Download the English models into stanza's cache."""
    import stanza

    folder = models_folder(None)
    try:
        stanza.download("en", model_dir=str(folder), processors=PROCESSORS, logging_level="WARN")
    except Exception as error:  # each of stanza's download back ends has its own exceptions
        raise RaycapError(
            f"Cannot download stanza's models into {folder}: {error}. Check the network, or "
            "copy that folder from a machine where `raycap fetch stanza` has run."
        ) from error
    model_files(folder)
