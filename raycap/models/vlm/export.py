"""Merging the adapters into the base model, and saving that as transformers does."""

import shutil
from pathlib import Path

from raycap.errors import RaycapError
from raycap.machine import require_disk
from raycap.models.folder import ModelFolder
from raycap.models.vlm.backbone import Backbone
from raycap.models.vlm.config import VLMConfig
from raycap.models.vlm.lora import add_adapters
from raycap.storage import Location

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
output = model.generate(**inputs, num_beams={beams}, length_penalty=0.0)
print(processor.decode({written}, skip_special_tokens=True).strip())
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
_NO_CHAT = 'inputs = processor(images=image, text=prompt or None, return_tensors="pt")'


def export_merged(folder: ModelFolder, config: VLMConfig, target: Path) -> None:
    """A small model stays in fp32: bf16 would round much of LoRA's change away."""
    stored = folder.read_weights()
    backbone, settings = Backbone.at(folder.encoder), folder.decoding()
    size = backbone.description["memory"]
    require_disk(Location.of(target.parent.parent), size, "the export", "Or choose another --out.")
    network, template = backbone.load_network(to_run=False), backbone.template
    if config.rank:
        wrapper, decoder = add_adapters(network, config), network.get_decoder()
        weights = {k.removeprefix("decoder."): x for k, x in stored.items()}
        if weights.keys() != {k for k, x in decoder.named_parameters() if x.requires_grad}:
            raise RaycapError(f"{folder.weights}: is not this model's. Copy the folder again.")
        decoder.load_state_dict(weights, strict=False)
        wrapper.merge_and_unload()
    # Many models are published with sampling and a repetition penalty, which raycap does not use.
    stated = network.generation_config
    network.generation_config = type(stated)(
        bos_token_id=stated.bos_token_id,
        decoder_start_token_id=stated.decoder_start_token_id,
        eos_token_id=template.ends,
        pad_token_id=template.tokenizer.pad_token_id,
        max_new_tokens=settings.max_tokens or folder.description.read_json()["max_tokens"],
    )
    network.save_pretrained(target)
    template.processor.save_pretrained(target)
    for code in backbone.folder.glob("*.py"):
        shutil.copy(code, target)
    prompt = template.resolve(config.prompt if settings.prompt is None else settings.prompt)
    card = _CARD.format(
        prompt=repr(prompt).replace("`", r"\x60"),  # Backticks could close the code block.
        inputs=_CHAT if template.is_chat else _NO_CHAT,
        beams=settings.skeleton_beam,
        written='output[0, inputs["input_ids"].shape[1] :]' if template.is_chat else "output[0]",
    )
    (target / "README.md").write_text(card, "utf-8")
