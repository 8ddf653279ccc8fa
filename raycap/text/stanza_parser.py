"""Decomposition by stanza's neural constituency parser."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from raycap.errors import RaycapError
from raycap.text.decompose import Decomposition, Span, decompose
from raycap.text.repairs import repaired_phrases
from raycap.text.stanza_models import PROCESSORS, model_files, unusable
from raycap.text.tokens import tokenize
from raycap.text.trees import Tree

# Longer text is parsed in pieces: stanza's trees are recursive, and its batches padded.
_MAX_TOKENS = 100


class StanzaParser:
    def __init__(self, folder: Path) -> None:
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

    def parse(self, captions: Sequence[str]) -> list[Decomposition]:
        return [decompose(*chunks) for chunks in self.chunk_all(list(map(tokenize, captions)))]

    def chunk_all(self, captions: Sequence[list[str]]) -> list[tuple[list[str], list[Span]]]:
        # An empty caption has no pieces, which matters: one empty list fails the whole batch.
        pieces = [(n, piece) for n, tokens in enumerate(captions) for piece in _pieces(tokens)]
        sentences = self._pipeline([piece for _, piece in pieces]).sentences if pieces else []
        trees = [Tree() for _ in captions]
        for (number, piece), sentence in zip(pieces, sentences, strict=True):
            tree = trees[number]
            _add_phrases(sentence.constituency, tree)
            # Only the shape is stanza's: the tokens stay exactly as they went in.
            tree.tokens[-len(piece) :] = piece
        return [repaired_phrases(tree) for tree in trees]


def _load_error(folder: Path, error: Exception) -> RaycapError:
    # Fetching again cannot mend this one, and unsafe loading is not ours to switch on.
    if "not in the zipfile format" in f"{error} {error.__cause__} {error.__context__}":
        return RaycapError(
            f"The stanza models in {folder} are not in torch's zip format, the only one that this "
            "torch loads safely. If you trust them, load each .pt file with weights_only=False "
            "and write it back with torch.save. Otherwise use the chunker."
        )
    return unusable(folder, f"they do not load ({type(error).__name__})")


def _pieces(tokens: list[str]) -> list[list[str]]:
    """Cut text that is too long, after a full stop where there is one."""
    pieces, start = [], 0
    while start < len(tokens):
        end = start + _MAX_TOKENS
        if end < len(tokens):
            end = next((i for i in range(end, start, -1) if tokens[i - 1] == "."), end)
        pieces.append(tokens[start:end])
        start = end
    return pieces


def _add_phrases(node: Any, tree: Tree) -> None:
    if node.is_preterminal():
        tree.tokens.append(node.children[0].label)
        tree.tags.append(node.label)
        return
    start = len(tree.tokens)
    for child in node.children:
        _add_phrases(child, tree)
    tree.close_phrase(node.label, start)
