"""Between transformers' folders and raycap's: a model as it is, and a trained one merged."""

import shutil
from pathlib import Path
from typing import Any

import raycap
from raycap.config import EncoderConfig
from raycap.errors import RaycapError
from raycap.machine import require_disk
from raycap.models.folder import ModelFolder
from raycap.models.vlm.backbone import Backbone, Template, add_adapters
from raycap.models.vlm.config import DEFAULT_MAX_TOKENS, VLMConfig
from raycap.models.vlm.encoder import VLMEncoder
from raycap.models.vlm.model import write_roles
from raycap.models.vlm.plain_path import PlainPath
from raycap.models.weights import write_tensors
from raycap.storage import Location, fingerprint
from raycap.storage.lock import cached_folder
from raycap.text.word_counts import WordRoles

# As in the vlm recipe, so that a model as it is shares its features with a run.
_ENCODER = EncoderConfig(size=512, int8=False)
_CARD = """\
---
library_name: transformers
pipeline_tag: image-text-to-text
tags: [image-captioning]
---

# An image captioner, exported from raycap

```python
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

folder = "path/to/this/folder"
processor = AutoProcessor.from_pretrained(folder)
model = AutoModelForImageTextToText.from_pretrained(folder)
image, prompt = Image.open("photo.jpg").convert("RGB"), {prompt}
{inputs}
inputs = inputs.to(model.device, model.dtype)
output = model.generate(**inputs, max_new_tokens={limit}, num_beams={beams}, length_penalty=0.0)
print(processor.decode(output[0, {start} :], skip_special_tokens=True).strip())
```

This is what raycap writes with both γ at 0: the dials and the limit on sentences are raycap's own.
The terms of the base model and of the training data may apply.
"""
_CHAT = """\
content = [{"type": "image", "image": image}, {"type": "text", "text": prompt}]
inputs = processor.apply_chat_template(
    [{"role": "user", "content": content}],
    add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt",
)"""
_NO_CHAT = 'inputs = processor(images=image, text=prompt, return_tensors="pt")'


def pretrained_folder(name: str) -> ModelFolder:
    """A transformers model as a `model/` folder in the user's cache, with no adapters."""
    config = VLMConfig(family="vlm", name=name, rank=0, dials="both")
    encoder = VLMEncoder.from_config(_ENCODER, config)
    base = encoder.backbone.folder
    roles = WordRoles.shipped()

    def write(place: Path) -> None:
        folder = ModelFolder(Location.of(place))
        shutil.copytree(base, folder.encoder.path, symlinks=True)
        write_tensors(folder.place / config.files[0], {})
        write_roles(folder.place, roles)
        folder.save_decoding(config.untrained_decoding)
        metadata = {"shape": encoder.shape(), "max_tokens": DEFAULT_MAX_TOKENS}
        folder.save_description(config, metadata)

    decoding = config.untrained_decoding.model_dump()
    key = fingerprint(raycap.__version__, base.name, name, decoding, roles.words)
    return ModelFolder(Location.of(cached_folder(key, write)))


def export_merged(folder: ModelFolder, config: VLMConfig, target: Path) -> None:
    """Merge the adapters into the base model, and save that as transformers does."""
    stored = folder.read_weights()
    backbone, settings = Backbone.at(folder.encoder), folder.decoding()
    size = backbone.description.memory
    require_disk(Location.of(target.parent.parent), size, "the export", "Or choose another --out.")
    # A small model stays in fp32: bf16 would round much of LoRA's change away.
    network = backbone.load_network(backbone.description.dtype)
    template = backbone.template
    if config.rank:
        wrapper, decoder = add_adapters(network, config), network.get_decoder()
        weights = {k.removeprefix("decoder."): x for k, x in stored.items()}
        if weights.keys() != {k for k, x in decoder.named_parameters() if x.requires_grad}:
            raise RaycapError(f"{folder.weights}: is not this model's. Copy the folder again.")
        decoder.load_state_dict(weights, strict=False)
        wrapper.merge_and_unload()
    limit = settings.max_tokens or folder.description.read_json()["max_tokens"]
    prompt = config.prompt if settings.prompt is None else settings.prompt
    card = _card(network, template, prompt, limit, settings.skeleton_beam)
    _reset_generation(network, template, limit)
    network.save_pretrained(target)
    template.processor.save_pretrained(target)
    for code in backbone.folder.glob("*.py"):
        shutil.copy(code, target)
    (target / "README.md").write_text(card, "utf-8")


def _card(network: Any, template: Template, prompt: str | None, limit: int, beams: int) -> str:
    text: str | None
    if template.is_chat:
        text, inputs, start = template.resolve(prompt), _CHAT, 'inputs["input_ids"].shape[1]'
    else:
        text, inputs = template.plain_text(prompt), _NO_CHAT
        start = str(PlainPath(network, template).context(prompt).shape[1])
    quoted = repr(text).replace("`", r"\x60")  # Backticks could close the code block.
    return _CARD.format(prompt=quoted, inputs=inputs, limit=limit, beams=beams, start=start)


def _reset_generation(network: Any, template: Template, limit: int) -> None:
    """Many models are published with sampling and a repetition penalty. raycap uses neither."""
    stated = network.generation_config
    network.generation_config = type(stated)(
        bos_token_id=stated.bos_token_id,
        decoder_start_token_id=stated.decoder_start_token_id,
        forced_bos_token_id=stated.forced_bos_token_id,
        eos_token_id=template.ends,
        pad_token_id=template.tokenizer.pad_token_id,
        max_new_tokens=limit,
    )
    if network.config.model_type == "blip-2":  # Its language model reads only its own config.
        network.config.text_config.eos_token_id = template.ends
