"""SigLIP's vectors of the training captions' words, for `model.word_cosines`.

A word takes 0.15 s on a CPU core, or 0.05 s with bf16, since SigLIP pads every text to 64 tokens.
So only the commonest words are embedded, and none that the cache has for the same encoder.
"""

import math
from functools import partial
from pathlib import Path

import numpy as np
import torch

from raycap.config import Config
from raycap.config.model import MOST_WORD_VECTORS
from raycap.data.cache import DatasetIndex, with_readers
from raycap.models.base import model_class
from raycap.models.devices import autocast, setup_device
from raycap.models.vision.siglip import SiglipScorer, siglip_identity, siglip_of_encoder
from raycap.models.vision.word_vectors import WordVectors
from raycap.progress import Progress, say
from raycap.recipes import trial_configs
from raycap.runtime import ActorStep, Cluster, Pool
from raycap.stages.prepare.steps import siglip_workers
from raycap.storage import Location
from raycap.storage.lock import fill_once, local_copy

_WORDS_A_JOB = 128
_IMAGES_FOR_MEAN = 4096

Vectors = dict[str, np.ndarray]  # By word.


def text_tower(config: Config) -> Path | None:
    """The SigLIP that embeds this run's words, downloaded if need be. None if there is none."""
    return siglip_of_encoder(config.encoder) if _uses_word_vectors(config) else None


def words_file(index: DatasetIndex, cache: Location) -> Location:
    return cache / "words" / index.encoder.name / f"{index.key}.safetensors"


def prepare_words(
    config: Config, index: DatasetIndex, cache: Location, cluster: Cluster
) -> Location | None:
    """The file of the data's WordVectors, unless the model takes none or the encoder has none."""
    if not _uses_word_vectors(config):
        return None
    file = words_file(index, cache)
    if file.exists():
        return file
    if not (model := text_tower(config)):
        say(
            "Note: model.word_cosines has no effect, as it needs a whole SigLIP model for the "
            "encoder, with encoder.pooled or encoder.output=embedding."
        )
        return None

    def write() -> None:
        counts = index.all_words()
        words = sorted(counts, key=lambda word: (-counts[word], word))[:MOST_WORD_VECTORS]
        known = _cached_vectors(file.parent, set(words))
        if missing := [word for word in words if word not in known]:
            known |= _embed(missing, model, cache, cluster)
        vectors = torch.tensor(np.stack([known[word] for word in words]))
        WordVectors(words, vectors, _sample_of_embeddings(index)).save(file)

    fill_once(cache, file, "the vectors of words", write)
    return file


def _uses_word_vectors(config: Config) -> bool:
    models = (one.model for one in (config, *trial_configs(config)))
    return any(model_class(model).uses_word_vectors(model) for model in models)


def _cached_vectors(folder: Location, wanted: set[str]) -> Vectors:
    files = (file for file in folder.children() if file.name.endswith(".safetensors"))
    found: Vectors = {}
    for stored in map(WordVectors.load, files):
        pairs = zip(stored.words, stored.vectors.numpy(), strict=True)
        found |= {word: vector.copy() for word, vector in pairs if word in wanted}
    return found


def _embed(words: list[str], model: Path, cache: Location, cluster: Cluster) -> Vectors:
    jobs = [words[start : start + _WORDS_A_JOB] for start in range(0, len(words), _WORDS_A_JOB)]
    identity = siglip_identity(model)
    shared, pool = siglip_workers(model, identity, cache, cluster, len(jobs))
    say(f"prepare: embedding {len(words):,} words on {pool}")
    step = ActorStep(partial(EmbedWords, shared, identity, pool), pool)
    found: Vectors = {}
    with Progress("words", len(words), "words") as progress:
        for vectors in cluster.actors("words", jobs, step):
            found |= vectors
            progress.advance(len(vectors))
    return found


class EmbedWords:
    def __init__(self, model: Location, key: str, pool: Pool) -> None:
        device = setup_device(pool.gpus > 0, pool.threads)
        self.siglip = SiglipScorer(local_copy(model, key), device)

    def __call__(self, words: list[str]) -> Vectors:
        with autocast(self.siglip.device, on_cpu=True):
            return dict(zip(words, self.siglip.embed_texts(words).numpy(), strict=True))


def _sample_of_embeddings(index: DatasetIndex) -> torch.Tensor:
    """Of blocks at even intervals. They are copied, so that no block's grids stay in memory."""
    blocks = index.blocks("train")[:: math.ceil(index.size("train") / _IMAGES_FOR_MEAN)]
    read = (block.read(reader).features for block, reader in with_readers(blocks))
    return torch.tensor(np.concatenate([features[:, -1].astype(np.float32) for features in read]))
