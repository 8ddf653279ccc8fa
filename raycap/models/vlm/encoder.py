"""The family's image encoder, and how its folder is made from a model's name.

That folder holds the whole base model, for every node to read. What cannot work on this machine is
refused before the weights are downloaded. Whether the fast path fits a model is found by trying it,
not by the architecture's name.
"""

import hashlib
import shutil
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, Self, cast

import numpy as np
import torch
import transformers
from huggingface_hub.constants import HF_HUB_CACHE
from PIL import Image
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from raycap.config import EncoderConfig, ModelConfig
from raycap.data.loader import Transform
from raycap.errors import RaycapError, first_line
from raycap.machine import release_freed_memory, require_disk, require_memory
from raycap.migrations import write_stored
from raycap.models import hub
from raycap.models.devices import autocast
from raycap.models.vision import int8
from raycap.models.vision.encoder import DESCRIPTION, IDENTITY_VERSION, ImageEncoder, as_features
from raycap.models.vlm import backbone
from raycap.models.vlm.backbone import Backbone, Template
from raycap.models.vlm.config import VLMConfig
from raycap.models.vlm.fast_path import FastPath, decoder_inputs, to_rows
from raycap.models.vlm.inputs import fit, pack, packed_shape
from raycap.models.vlm.plain_path import PlainPath
from raycap.models.weights import checksums_of
from raycap.progress import say
from raycap.storage import Location, fingerprint
from raycap.storage.lock import cached_folder, local_copy

# Raise it when the same model and image give other features.
_FEATURES_VERSION = 1
# Raise it when `_set_up` writes another folder for some model. Features have their own keys.
_FOLDER_VERSION = 2
# On the fast path the processor gets images of up to this many times `encoder.size` a side.
_OVERSIZE = 2
_SHRINK = 0.9  # For an image that gives more tokens than the cache has room for.
_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]
_COPIED = ("model*.index.json", "config.json", "generation_config.json", "*.py")
_LARGE_MODEL = 1_000_000_000
# Tiles multiply an image's cost by up to 17.
_TILING = ("do_image_splitting", "crop_to_patches", "do_pan_and_scan")
_TILE_GRIDS = "image_grid_pinpoints"  # LLaVA's sizes to tile, in its processor and its config.
_LARGEST_SIDE = 10_000  # A larger `longest_edge` is an area, as Qwen's is.

_TRIAL_SIZES = ((160, 288), (352, 192))
_TRIAL_CAPTIONS = ("Two children play with a red ball.", "A dog runs.")
_ASPECTS = (1, 4 / 3, 3 / 4, 2, 1 / 2, 4, 1 / 4)
_KNOWN_INPUTS = {"inputs_embeds", "position_ids", "attention_mask"}
# Of the logits' spread. Rounding stays well below these.
_TOLERANCE = {torch.float32: 0.005, torch.bfloat16: 0.1}
_LONGEST_SEQUENCE = 4096


class VLMEncoder(ImageEncoder):
    def __init__(self, backbone: Backbone) -> None:
        self.backbone = backbone
        super().__init__(backbone.description.config)

    @classmethod
    def from_config(cls, config: EncoderConfig, model: ModelConfig) -> Self:
        model = cast(VLMConfig, model)
        if not config.pretrained:
            raise RaycapError("encoder.pretrained: a vlm's features need its published weights.")
        config = int8.where_faster(config)
        encoder = cls.load(_install(model, config))
        if cause := encoder.backbone.description.why_plain:
            say(
                f"Note: {model.name} takes the plain path, as {cause}. That is several times "
                "slower: it encodes an image again for each caption."
            )
        if config.int8 and not encoder.backbone.description.quantizes:
            int8.note_unsupported()
        return encoder

    @classmethod
    def check_config(cls, config: EncoderConfig, model: ModelConfig) -> None:
        _inspect(cast(VLMConfig, model))

    @classmethod
    def load(cls, folder: Location) -> Self:
        return cls(Backbone.at(folder))

    def save(self, folder: Location) -> None:
        Location.of(self.backbone.folder).copy_folder(folder, last=DESCRIPTION)

    def identity(self) -> str:
        return self.backbone.description.identity

    def shape(self) -> tuple[int, int]:
        return self.backbone.description.shape

    def disk_size(self) -> int:
        return sum(file.stat().st_size for file in self.backbone.folder.glob("*.safetensors"))

    @property
    def transform(self) -> Transform:
        oversize = _OVERSIZE if self.backbone.is_fast else 1
        return partial(fit, side=oversize * self.config.size)

    def forward(self, pixels: Tensor) -> Tensor:
        raise NotImplementedError("Its images differ in size, and it never learns: use `encode`.")

    def _encode_at_once(self, pixels: Sequence[np.ndarray] | np.ndarray | Tensor) -> np.ndarray:
        """An image with fewer tokens than the most is padded with zeros."""
        if not self.backbone.is_fast:
            return np.stack([pack(np.asarray(one), self.config.size) for one in pixels])
        features = np.zeros((len(pixels), *self.shape()), np.float16)
        for padded, one in zip(features, pixels, strict=True):
            rows = self._rows(Image.fromarray(np.asarray(one)))
            padded[: len(rows)] = as_features(rows)
        return features

    def _rows(self, image: Image.Image) -> Tensor:
        template, network = self.backbone.template, self._network
        inputs = template.inputs(image, None)
        span = template.image_span(inputs)
        if span.stop - span.start > self.shape()[0]:  # An odd shape, rounded up on both sides.
            longest = int(max(image.size) * _SHRINK)
            return self._rows(image.resize((min(image.width, longest), min(image.height, longest))))
        inputs = {name: values.to(network.device) for name, values in inputs.items()}
        with autocast(network.device), decoder_inputs(network.get_decoder(), stop=True) as recorded:
            network(**inputs, use_cache=False)
        return to_rows(recorded, span)

    @cached_property
    def _network(self) -> Any:
        """The model, loaded for the first image, without the layers that never run here."""
        network = self.backbone.load_network()
        network.get_decoder().layers = nn.ModuleList()
        network.set_output_embeddings(nn.Identity())
        int8.keep_tokens_contiguous(network.to(self.blank.device).base_model)
        if self.config.int8:
            int8.quantize(network.base_model)
        release_freed_memory()
        return network


class _Source(NamedTuple):
    """A published model's files on this machine."""

    folder: Path
    dtype: str  # To load it in.
    weights: int
    memory: int  # In bytes.


def _install(model: VLMConfig, encoder: EncoderConfig) -> Location:
    """The model's `encoder/` folder in the user's cache, which is made the first time."""
    source = _inspect(model)
    hub.download_weights(model.name, source.folder)
    files = sorted(file for file in source.folder.iterdir() if file.is_file())
    stamps = [(str(file), Location.of(file).stamp()) for file in files]
    settings = encoder.model_dump(), model.dtype, model.processor, model.fast
    versions = _FEATURES_VERSION, _FOLDER_VERSION, transformers.__version__
    key = fingerprint(versions, stamps, settings)
    return Location.of(cached_folder(key, lambda folder: _set_up(folder, source, model, encoder)))


def _inspect(model: VLMConfig) -> _Source:
    """Fetch the small files alone, and check the model against this machine."""
    name, dtype = model.name, model.dtype
    trust = backbone.trusts_remote_code()
    if hub.is_on_hub(name):
        folder = hub.download(name, [*_SMALL_FILES, "*.py"] if trust else _SMALL_FILES)
    else:
        place = Location.of(name)
        stamps = [] if place.is_local else [file.stamp() for file in place.children()]
        folder = local_copy(place, fingerprint(place.uri, stamps))
    network = backbone.outline_network(folder, name)
    weights = sum(tensor.numel() for tensor in network.parameters())
    if dtype == "auto":
        dtype = "bfloat16" if weights >= _LARGE_MODEL else "float32"
    memory = weights * getattr(torch, dtype).itemsize
    require_memory(name, memory)
    if hub.is_on_hub(name) and not any(folder.glob(hub.WEIGHT_FILES)):
        stored = weights * (network.config.dtype or torch.float32).itemsize
        require_disk(Location.of(HF_HUB_CACHE), stored, f"{name}'s download", "Or set HF_HOME.")
    return _Source(folder, dtype, weights, memory)


def _set_up(folder: Path, source: _Source, model: VLMConfig, encoder: EncoderConfig) -> None:
    processor = backbone.load_processor(source.folder, model.name)
    changes = _image_settings(processor, model, encoder.size)
    images = processor.image_processor
    processor.image_processor = type(images).from_dict(images.to_dict() | changes)
    processor.save_pretrained(folder)
    for file in source.folder.glob(hub.WEIGHT_FILES):
        (folder / file.name).symlink_to(file.resolve())
    for pattern in _COPIED:
        for file in source.folder.glob(pattern):
            shutil.copyfile(file, folder / file.name)
    if _TILE_GRIDS in changes:
        config = Location.of(folder / "config.json")
        config.write_json(config.read_json() | {_TILE_GRIDS: changes[_TILE_GRIDS]})

    network = backbone.load_network(folder, source.dtype, model.name)
    with hub.explained(f"{model.name}: fails on a trial image and caption"):
        facts = _try_fast_path(network, Template(folder, model.name), _OVERSIZE * encoder.size)
    if not model.fast:
        facts = {"why_plain": "model.fast is false"}
    facts.setdefault("shape", packed_shape(encoder.size))
    # Weights that were published in bf16 lose nothing in it.
    published = backbone.read_config(folder, model.name).dtype
    facts["may_halve"] = model.dtype == "auto" and published == torch.bfloat16
    facts["quantizes"] = facts["why_plain"] is None and int8.can_quantize(network.base_model)
    facts["sha256"] = checksums_of(Location.of(folder))

    # By the source's files, so that a run still resumes after an upgrade of transformers.
    checksum = _checksum(source.folder, facts["sha256"])
    key = [checksum, changes, encoder.size, facts["shape"], (source.dtype, facts["may_halve"])]
    if encoder.int8 and facts["quantizes"]:
        key.append("int8")
    facts["identity"] = fingerprint(_FEATURES_VERSION, IDENTITY_VERSION, key)
    facts |= {"dtype": source.dtype, "weights": source.weights, "memory": source.memory}
    write_stored(Location.of(folder / DESCRIPTION), {"config": encoder.model_dump()} | facts)


def _image_settings(processor: Any, model: VLMConfig, side: int) -> dict[str, Any]:
    images = getattr(processor, "image_processor", None)
    if images is None:
        raise RaycapError(f"{model.name}: has no image processor, or no tokenizer beside it.")
    if unknown := [name for name in model.processor if not hasattr(images, name)]:
        raise RaycapError(f"model.processor: {type(images).__name__} has no setting {unknown[0]}.")
    changes = _without_tiles(processor, model.processor)
    size = dict(getattr(images, "size", None) or {})
    if (size.get("longest_edge") or 0) > _LARGEST_SIDE:
        least = min(size["shortest_edge"], side**2)
        changes["size"] = {"shortest_edge": least, "longest_edge": side**2}
    return changes | model.processor


def _without_tiles(processor: Any, asked: dict[str, Any]) -> dict[str, Any]:
    """The image processor's settings that give an image the fewest tiles."""
    images = processor.image_processor
    changes: dict[str, Any] = {name: False for name in _TILING if getattr(images, name, False)}
    # A processor may overrule that switch at each call, as InternVL's does.
    overrules = getattr(processor, "images_kwargs", {}).get("crop_to_patches")
    if overrules and not asked.get("crop_to_patches"):
        changes["max_patches"] = 1
    if grids := getattr(images, _TILE_GRIDS, None):
        tile = min(map(min, grids))
        changes[_TILE_GRIDS] = [[tile, tile]]
    return changes


def _checksum(folder: Path, of_weights: dict[str, str]) -> str:
    digest = hashlib.sha256(b"".join(bytes.fromhex(x) for _, x in sorted(of_weights.items())))
    for pattern in ("*.json", "*.jinja"):
        for path in sorted(folder.glob(pattern)):
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


@torch.no_grad()
def _try_fast_path(network: Any, template: Template, side: int) -> dict[str, Any]:
    """`why_plain`, or the fast path's `shape` and `axes`. Raises if not even `forward` runs."""
    random = np.random.default_rng(0)
    decoder = network.get_decoder()
    captions = [template.encode(text) for text in _TRIAL_CAPTIONS]
    plain = PlainPath(network, template)
    images, expected, inputs = [], [], []
    for size in _TRIAL_SIZES:
        colours = random.integers(256, size=(4, 4, 3), dtype="u1")
        images.append(Image.fromarray(colours).resize(size))
        with decoder_inputs(decoder, stop=False) as recorded:
            expected.append(plain.image_logits(images[-1], captions[-1:], None).float())
        inputs.append(recorded)
    if cause := _obstacle(network, template, inputs[0]):
        return {"why_plain": cause}
    try:
        spans = [template.image_span(template.inputs(image, None)) for image in images]
        rows = pad_sequence(list(map(to_rows, inputs, spans)), batch_first=True)
        positions = inputs[0].get("position_ids")
        # Qwen has three axes: time, height and width.
        axes = 1 if positions is None or positions.ndim == 2 else len(positions)
        fast = FastPath(decoder, network.get_output_embeddings(), template, axes)
        found = torch.cat(list(fast.logits(rows.half(), [captions, captions[-1:]], None)))
    except Exception as error:  # Whatever an architecture makes of such a mask.
        return {"why_plain": f"its language model cannot run alone ({first_line(error)})"}
    reference = torch.cat(expected)
    difference = (found[len(captions[0]) :].float() - reference).square().mean().sqrt()
    if not difference <= _TOLERANCE[network.dtype] * reference.std():
        return {"why_plain": "its language model alone gives other results than the whole model"}
    return {"why_plain": None, "shape": (_most_tokens(template, side), rows.shape[2]), "axes": axes}


def _obstacle(network: Any, template: Template, recorded: dict[str, Any]) -> str | None:
    text = network.config.get_text_config()
    window, kinds = getattr(text, "sliding_window", None), getattr(text, "layer_types", None)
    windowed = not kinds and window and window < _LONGEST_SEQUENCE
    if not template.is_chat:
        return "it has no chat template"
    if template.image_token is None or recorded.get("inputs_embeds") is None:
        return "its language model does not read the image as tokens"
    if others := [k for k, x in recorded.items() if _holds_tensors(x) and k not in _KNOWN_INPUTS]:
        return f"its language model also needs {others[0]}"
    if windowed or set(kinds or ()) - {"full_attention"}:
        return "not all of its layers attend to the whole sequence"
    mask = recorded.get("attention_mask")
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        return "it builds an attention mask of its own"
    return None


def _holds_tensors(value: Any) -> bool:
    return isinstance(value, Tensor) or (isinstance(value, list | tuple) and bool(value))


def _most_tokens(template: Template, side: int) -> int:
    counts = []
    for aspect in _ASPECTS:
        image = Image.new("RGB", (int(side * aspect**0.5), int(side / aspect**0.5)), "gray")
        span = template.image_span(template.inputs(image, None))
        counts.append(span.stop - span.start)
    return max(counts)
