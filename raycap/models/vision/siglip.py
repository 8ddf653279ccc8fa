"""SigLIP's cosine similarity between an image and each of its captions.

Texts are lower-cased and padded to all 64 positions without a mask, as in its training. The
padding takes part in the computation: with the 50 or so pads of a caption merged into nine,
embeddings had a cosine of only 0.71 with the true ones.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor
from torch.nn.functional import normalize

from raycap.config import EncoderConfig
from raycap.data.batching import bounded_batches, read_ahead
from raycap.data.image_decoders import ImageDecoders
from raycap.data.images import open_upright
from raycap.data.samples import BadSample, Entry, Problem, Sample
from raycap.errors import RaycapError
from raycap.models import hub
from raycap.models.devices import autocast, to_device
from raycap.models.out_of_memory import in_parts_that_fit
from raycap.models.vision.encoder import IDENTITY_VERSION
from raycap.models.weights import checksums_of
from raycap.storage import Location, fingerprint

_SMALL_FILES = ["*.json", "*.model"]
# Small batches keep the activations in a CPU's caches. A text has a third of an image's tokens.
_IMAGES_AT_ONCE = {"cpu": 4, "cuda": 128}
_TEXTS_PER_IMAGE = 5
# With the default model this is a cosine of 0.078, which lies between wrong and right captions.
_POOR_LOGIT = -8.0
_USUAL_STATISTICS = [0.5, 0.5, 0.5]  # SigLIP's mean, and also its deviation.


def check_siglip(name: str) -> Path:
    """The model's folder on this machine, with at least its small files."""
    is_on_hub = hub.is_on_hub(name)
    folder = hub.download(name, _SMALL_FILES) if is_on_hub else Path(name).expanduser().absolute()
    file = Location.of(folder / "config.json")
    if not file.is_file():
        raise RaycapError(f"audit.model: {name} is no hub id, and no folder with a config.json.")
    config = file.read_json()
    kind = config.get("model_type") if isinstance(config, dict) else None
    if kind != "siglip":
        raise RaycapError(
            f"audit.model: {name} is a {kind} model. Name a SigLIP of fixed resolution, such as "
            "google/siglip2-base-patch16-224."
        )
    return folder


def download_siglip(name: str) -> Path:
    folder = check_siglip(name)
    hub.download_weights(name, folder)
    return folder


def siglip_of_encoder(encoder: EncoderConfig) -> Path | None:
    """The whole model, if the encoder is a SigLIP's image tower and gives its embedding."""
    gives_embedding = encoder.pooled or encoder.output == "embedding"
    is_of_transformers = not encoder.name.startswith(("timm/", "torchvision/"))
    if not (gives_embedding and is_of_transformers and encoder.pretrained):
        return None
    problem = f"model.word_cosines: needs the text tower of {encoder.name}"
    with hub.explained(problem):
        config = Location.of(hub.hub_file(encoder.name, "config.json")).read_json()
    if config.get("model_type") != "siglip":
        return None
    folder = download_siglip(encoder.name)
    if (folder / "tokenizer_config.json").is_file():
        return folder
    if hub.is_on_hub(encoder.name):  # An earlier download may have been of the image tower alone.
        raise RaycapError(
            f"{problem}, whose tokenizer is missing. Run `raycap fetch RECIPE` online."
        )
    return None


def siglip_files(folder: Path) -> list[Path]:
    patterns = [*_SMALL_FILES, hub.WEIGHT_FILES]
    return sorted(file for pattern in patterns for file in folder.glob(pattern))


def siglip_identity(folder: Path) -> str:
    """A cache key, of the weights and not of their name."""
    return fingerprint(checksums_of(Location.of(folder)), IDENTITY_VERSION)


def _statistics(folder: Path) -> tuple[list[float], list[float]]:
    """Each channel's mean and deviation, from the file that transformers would read."""
    nested, own = (Location.of(folder / f"{x}_config.json") for x in ("processor", "preprocessor"))
    stated = nested.read_json().get("image_processor") if nested.is_file() else None
    stated = stated or (own.read_json() if own.is_file() else {})
    mean, std = (stated.get(name) or _USUAL_STATISTICS for name in ("image_mean", "image_std"))
    return mean, std


def _square(content: bytes, side: int) -> np.ndarray:
    with open_upright(content, side) as image:
        return np.asarray(image.resize((side, side), Image.Resampling.BILINEAR))


def _file_size(decoded: tuple[Sample | Problem, object]) -> int:
    item, _ = decoded
    return len(item.image) if isinstance(item, Sample) else 0


class SiglipScorer:
    def __init__(self, folder: Path, device: torch.device) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        with hub.explained(f"{folder}: its tokenizer cannot load"):
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(
                folder, trust_remote_code=False
            )
        model = hub.load_pretrained(transformers.SiglipModel, folder, folder, dtype=torch.float32)
        self.model, self.device = model.to(device), device
        self.size = model.config.vision_config.image_size
        self.positions = model.config.text_config.max_position_embeddings
        self.mean, self.std = (torch.tensor(x, device=device) for x in _statistics(folder))
        self.batch_size = _IMAGES_AT_ONCE[device.type]
        self.poor_cosine = ((_POOR_LOGIT - model.logit_bias) / model.logit_scale.exp()).item()

    def score(
        self,
        items: Iterable[Sample | Problem],
        texts_of: Callable[[Entry], list[str]],
        decoders: ImageDecoders | None = None,
    ) -> Iterator[tuple[Sample, list[float]] | Problem]:
        """Each sample with a cosine for each of its texts. Problems pass through."""

        def scored(part: list[tuple[Sample, np.ndarray]]) -> list[tuple[Sample, list[float]]]:
            samples, pixels = zip(*part, strict=True)
            texts = [texts_of(sample.entry) for sample in samples]
            return list(zip(samples, self.cosines(np.stack(pixels), texts), strict=True))

        decoders = decoders or ImageDecoders(torch.get_num_threads(), self.size)
        files = ((item, item.image if isinstance(item, Sample) else b"") for item in items)
        decoded = decoders.map(partial(_square, side=self.size), files)
        for batch in read_ahead(bounded_batches(decoded, self.batch_size, _file_size)):
            usable = []
            for item, pixels in batch:
                if isinstance(item, Problem):
                    yield item
                elif isinstance(pixels, BadSample):
                    yield Problem(item.key, str(pixels))
                else:
                    usable.append((item, pixels))
            yield from itertools.chain(*in_parts_that_fit(scored, usable))

    @torch.inference_mode()
    def cosines(self, pixels: np.ndarray, texts: list[list[str]]) -> list[list[float]]:
        """uint8 [images, size, size, 3], and each image's texts."""
        counts = [len(some) for some in texts]
        if not any(counts):
            return [[] for _ in texts]
        with autocast(self.device):
            images = self._embed_images(pixels)
            captions = self.embed_texts(list(itertools.chain(*texts)))
        products = (captions * images.repeat_interleave(torch.tensor(counts), dim=0)).sum(dim=1)
        if not products.isfinite().all():
            raise RaycapError(f"{self.model.name_or_path}: gives scores that are not finite.")
        return [some.tolist() for some in products.split(counts)]

    def _embed_images(self, pixels: np.ndarray) -> Tensor:
        values = (to_device(pixels, self.device) / 255 - self.mean) / self.std
        found = self.model.vision_model(pixel_values=values.permute(0, 3, 1, 2))
        return normalize(found.pooler_output.float()).cpu()

    @torch.inference_mode()
    def embed_texts(self, texts: list[str]) -> Tensor:
        """A long text is cut into equal windows, and its cosine is the mean of theirs."""
        lowered = [" ".join(text.lower().split()) for text in texts]
        tokens = self.tokenizer(lowered, add_special_tokens=False)["input_ids"]
        windows = [self._windows(ids) for ids in tokens]
        rows = to_device(np.concatenate(windows), self.device)
        parts = [
            self.model.text_model(input_ids=some).pooler_output
            for some in rows.split(self.batch_size * _TEXTS_PER_IMAGE)
        ]
        embeddings = normalize(torch.cat(parts).float()).cpu()
        return torch.stack([some.mean(dim=0) for some in embeddings.split(list(map(len, windows)))])

    def _windows(self, ids: list[int]) -> np.ndarray:
        count = max(math.ceil(len(ids) / (self.positions - 1)), 1)
        rows = np.full((count, self.positions), self.tokenizer.pad_token_id, np.int64)
        for row, part in zip(rows, np.array_split(ids, count), strict=True):
            row[: len(part) + 1] = [*part, self.tokenizer.eos_token_id]
        return rows
