"""Decomposition by stanza's neural constituency parser."""

from pathlib import Path
from typing import Any

from raycap.errors import RaycapError
from raycap.text.stanza_models import PROCESSORS, model_files, unusable
from raycap.text.tree_parser import TreeParser
from raycap.text.trees import Tree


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
            raise _load_error(folder, error) from error

    def trees(self, sentences: list[list[str]]) -> list[Tree]:
        trees = [Tree() for _ in sentences]
        for tree, parsed in zip(trees, self._pipeline(sentences).sentences, strict=True):
            _add_phrases(parsed.constituency, tree)
        return trees


def _load_error(folder: Path, error: Exception) -> RaycapError:
    # Fetching again cannot mend this one, and unsafe loading is not ours to switch on.
    if "not in the zipfile format" in f"{error} {error.__cause__} {error.__context__}":
        return RaycapError(
            f"The stanza models in {folder} are not in torch's zip format, the only one that this "
            "torch loads safely. If you trust them, load each .pt file with weights_only=False "
            "and write it back with torch.save. Otherwise use the chunker."
        )
    return unusable(folder, f"they do not load ({type(error).__name__})")


def _add_phrases(node: Any, tree: Tree) -> None:
    if node.is_preterminal():
        tree.tokens.append(node.children[0].label)
        tree.tags.append(node.label)
        return
    start = len(tree.tokens)
    for child in node.children:
        _add_phrases(child, tree)
    tree.close_phrase(node.label, start)
