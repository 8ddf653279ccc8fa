"""stanza's neural constituency parser and its model files. stanza is slow, so imported late."""

import hashlib
import importlib.metadata
import json
import os
import runpy
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from raycap.errors import RaycapError
from raycap.text.tree_parser import TreeParser
from raycap.text.trees import Tree

PROCESSORS = "tokenize,pos,constituency"


class StanzaParser(TreeParser):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        model_files(folder)
        import stanza

        try:
            self._pipeline = stanza.Pipeline(
                "en",
                dir=str(folder),
                processors=PROCESSORS,
                tokenize_pretokenized=True,
                download_method=None,
                constituency_batch_size=128,
                use_gpu=False,
                logging_level="ERROR",
            )
        except Exception as error:  # a damaged checkpoint fails in many ways
            if "not in the zipfile format" not in f"{error} {error.__cause__} {error.__context__}":
                raise _models_error(folder, f"they do not load ({type(error).__name__})") from error
            # Downloading again would not fix this, and only the user may opt in to unsafe loading.
            raise RaycapError(
                f"The stanza models in {folder} are not in torch's zip format, the only one that "
                "this torch loads safely. If you trust them, load each .pt file with "
                "weights_only=False and write it back with torch.save. Otherwise use the chunker."
            ) from error

    def trees(self, sentences: list[list[str]]) -> list[Tree]:
        trees = [Tree() for _ in sentences]
        for tree, parsed in zip(trees, self._pipeline(sentences).sentences, strict=True):
            _add_phrases(parsed.constituency, tree)
        return trees


def _add_phrases(node: Any, tree: Tree) -> None:
    if node.is_preterminal():
        tree.tokens.append(node.children[0].label)
        tree.tags.append(node.label)
        return
    start = len(tree.tokens)
    for child in node.children:
        _add_phrases(child, tree)
    tree.close_phrase(node.label, start)


def models_folder(model: str | None) -> Path:
    """The given resources folder, or else the one that stanza itself would use."""
    if named := model or os.environ.get("STANZA_RESOURCES_DIR"):
        return Path(named).expanduser()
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
        raise _models_error(folder, f"cannot read {index.name} ({error.strerror})") from error
    except (ValueError, KeyError, TypeError) as error:
        raise _models_error(folder, f"{index.name} lists no English constituency parser") from error
    for file in files:
        if not file.is_file():
            raise _models_error(folder, f"{file.relative_to(folder)} is missing")
    return sorted(set(files))


def models_fingerprint(folder: Path) -> str:
    digest = hashlib.sha256(importlib.metadata.version("stanza").encode())
    for path in model_files(folder):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def _models_error(folder: Path, cause: str) -> RaycapError:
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
