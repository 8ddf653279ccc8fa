"""A downloaded model, set up once as an `encoder/` folder in the user's cache."""

import hashlib
import shutil
from pathlib import Path
from typing import Any

import torch
import transformers

from raycap.config import EncoderConfig
from raycap.data.images import PIXELS_VERSION
from raycap.errors import RaycapError, first_line
from raycap.models.vision.encoder import DESCRIPTION, FORMAT_VERSION
from raycap.models.vision.int8 import can_quantize
from raycap.models.vlm.backbone import load_network, load_processor
from raycap.models.vlm.config import VLMConfig
from raycap.models.vlm.download import WEIGHTS, Download, download_model, read_config
from raycap.models.vlm.images import packed_shape
from raycap.models.vlm.probe import probe
from raycap.models.vlm.template import Template
from raycap.models.weights import checksums_of
from raycap.storage import Location, fingerprint
from raycap.storage.lock import cached_folder

# Raise it when the same model and image give other features.
_FEATURES_VERSION = 1
# On the fast path the processor gets images of up to this many times `encoder.size` a side.
OVERSIZE = 2
# Tiles multiply an image's cost by up to 17.
_TILING = ("do_image_splitting", "crop_to_patches", "do_pan_and_scan")
_LINKED = (WEIGHTS, "model*.index.json", "config.json", "generation_config.json", "*.py")
_LARGEST_SIDE = 10_000  # A larger `longest_edge` is an area, as Qwen's is.


def install(model: VLMConfig, encoder: EncoderConfig) -> Location:
    source = download_model(model.name, model.dtype)
    files = sorted(file for file in source.folder.iterdir() if file.is_file())
    stamps = [(str(file), Location.of(file).stamp()) for file in files]
    settings = encoder.model_dump(), model.dtype, model.processor, model.fast
    key = fingerprint(_FEATURES_VERSION, transformers.__version__, stamps, settings)
    return Location.of(cached_folder(key, lambda folder: _set_up(folder, source, model, encoder)))


def _set_up(folder: Path, source: Download, model: VLMConfig, encoder: EncoderConfig) -> None:
    processor = load_processor(source.folder, model.name)
    changes = _image_settings(processor, model, encoder.size)
    images = processor.image_processor
    processor.image_processor = type(images).from_dict(images.to_dict() | changes)
    processor.save_pretrained(folder)
    for file in (file for pattern in _LINKED for file in source.folder.glob(pattern)):
        if file.suffix == ".safetensors":
            (folder / file.name).symlink_to(file.resolve())
        else:
            shutil.copyfile(file, folder / file.name)
    network = load_network(folder, source.dtype, model.name)
    config, processor = read_config(folder, model.name), load_processor(folder, model.name)
    try:
        template = Template(processor, config, folder)
        facts = probe(network, template, OVERSIZE * encoder.size)
    except Exception as error:  # From any of over a hundred architectures.
        cause = first_line(error)
        raise RaycapError(f"{model.name}: fails on a trial image and caption: {cause}") from error
    if not model.fast:
        facts = {"why_plain": "model.fast is false"}
    facts = {"shape": packed_shape(encoder.size), "dtype": source.dtype} | facts
    # Weights that were published in bf16 lose nothing in it.
    facts["may_halve"] = model.dtype == "auto" and config.dtype == torch.bfloat16
    # By the source's files, so that a run still resumes after an upgrade of transformers.
    precision = source.dtype, facts["may_halve"]
    sha256 = checksums_of(Location.of(folder))
    inputs = [_checksum(source.folder, sha256), changes, encoder.size, facts["shape"], precision]
    facts["quantizes"] = facts["why_plain"] is None and can_quantize(network.base_model)
    if encoder.int8 and facts["quantizes"]:
        inputs.append("int8")
    identity = fingerprint(_FEATURES_VERSION, PIXELS_VERSION, inputs)
    header = {"format_version": FORMAT_VERSION, "config": encoder.model_dump()}
    sizes = {"identity": identity, "weights": source.weights, "memory": source.memory}
    Location.of(folder / DESCRIPTION).write_json(header | sizes | facts | {"sha256": sha256})


def _image_settings(processor: Any, model: VLMConfig, side: int) -> dict[str, Any]:
    if (images := getattr(processor, "image_processor", None)) is None:
        raise RaycapError(f"{model.name}: has no image processor, or no tokenizer beside it.")
    if unknown := [name for name in model.processor if not hasattr(images, name)]:
        raise RaycapError(f"model.processor: {type(images).__name__} has no setting {unknown[0]}.")
    changes: dict[str, Any] = {name: False for name in _TILING if getattr(images, name, False)}
    size = dict(getattr(images, "size", None) or {})
    if (size.get("longest_edge") or 0) > _LARGEST_SIDE:
        least = min(size["shortest_edge"], side**2)
        changes["size"] = {"shortest_edge": least, "longest_edge": side**2}
    return changes | model.processor


def _checksum(folder: Path, of_weights: dict[str, str]) -> str:
    digest = hashlib.sha256(b"".join(bytes.fromhex(x) for _, x in sorted(of_weights.items())))
    for pattern in ("*.json", "*.jinja"):
        for path in sorted(folder.glob(pattern)):
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
