"""The base model in an `encoder/` folder: transformers' own files, and `encoder.json`.

All that raycap needs to know of an architecture comes from these files, and none from its name.
"""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

import torch
import transformers
from PIL import Image
from pydantic import model_validator
from torch import Tensor, nn

from raycap.config import Count
from raycap.errors import RaycapError
from raycap.machine import require_memory
from raycap.models.devices import runs_on_bf16_cpu
from raycap.models.hub import explained, load_pretrained
from raycap.models.vision.encoder import EncoderDescription
from raycap.models.vlm.config import VLMConfig
from raycap.models.weights import verify
from raycap.storage import Location, fingerprint
from raycap.storage.lock import local_copy

transformers.utils.logging.disable_progress_bar()

# Of eleven prompts, SmolVLM-256M as it is scored best with this one on validation photos.
DEFAULT_PROMPT = "What does this image show? Answer in one sentence."
# Models that were trained on named tasks: the one for a short caption, and what precedes a task.
_TASKS = {"florence2": ("<CAPTION>", ""), "paligemma": ("caption en", "<image>")}
_MARK = "Xyzzy"  # Stands for a caption, to find what the template puts around one.
_SMALLEST_SIDE = 32  # Processors mistake a side of 1 or 3 pixels for the channels.
# Consent is the user's, so it is no setting: a downloaded model's files could grant that.
_TRUST_VARIABLE = "RAYCAP_TRUST_REMOTE_CODE"
# A CPU compiles bf16 kernels for each length of sequence, and would keep 1,024: half a gigabyte.
_KERNEL_CACHES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64", "LRU_CACHE_CAPACITY": "64"}


class _Description(EncoderDescription):
    weights: Count
    memory: Count
    dtype: Literal["float32", "bfloat16"]
    may_halve: bool  # Whether it runs in bf16 on a CPU that is faster in it.
    why_plain: str | None  # None if it takes the fast path.
    axes: int | None = None  # Of its positions.
    quantizes: bool  # Whether `encoder.int8` applies.

    @model_validator(mode="after")
    def _has_what_the_fast_path_needs(self) -> Self:
        if self.why_plain is None and self.axes is None:
            raise ValueError("axes: is missing")
        return self


@dataclass(frozen=True)
class Backbone:
    folder: Path
    description: _Description

    @classmethod
    def at(cls, folder: Location) -> Self:
        description = _Description.read(folder)
        local = local_copy(folder, fingerprint(folder.uri, description.model_dump()))
        backbone = cls(local, description)
        if backbone.dtype == "bfloat16":  # Now, as the first kernel that runs reads them.
            for name, capacity in _KERNEL_CACHES.items():
                os.environ.setdefault(name, capacity)
        return backbone

    @property
    def dtype(self) -> str:
        """A model folder moves between machines, so each picks the type to run it in."""
        halved = self.description.may_halve and runs_on_bf16_cpu()
        return "bfloat16" if halved else self.description.dtype

    @property
    def is_fast(self) -> bool:
        return self.description.why_plain is None

    @cached_property
    def template(self) -> "Template":
        return Template(self.folder, str(self.folder))

    def load_network(self, dtype: str | None = None) -> Any:
        """The whole model, frozen and on the CPU, by default in this machine's type."""
        require_memory(str(self.folder), self.description.memory)
        verify(self.folder, self.description.sha256)
        return load_network(self.folder, dtype or self.dtype, str(self.folder))


class Template:
    """What the model reads and writes, by its own processor and chat template."""

    def __init__(self, folder: Path, name: str) -> None:
        config = read_config(folder, name)
        self.processor = load_processor(folder, name)
        self.tokenizer = self.processor.tokenizer
        self.is_chat = bool(getattr(self.processor, "chat_template", None))
        self.image_token: int | None = getattr(config, "image_token_id", None)
        self._task, self._before_task = _TASKS.get(config.model_type, ("", ""))
        # What stands between the prompt and a caption, such as a space.
        self.lead, end = self._around_a_caption() if self.is_chat else ("", None)
        stated: list[int] | int | None = None
        if (folder / "generation_config.json").exists():
            stated = transformers.GenerationConfig.from_pretrained(folder).eos_token_id
        ends = [end, self.tokenizer.eos_token_id, self.tokenizer.sep_token_id]
        ends += stated if isinstance(stated, list) else [stated]
        # Any of them ends a caption. Training teaches the first.
        self.ends = [token for token in dict.fromkeys(ends) if token is not None]

    def resolve(self, prompt: str | None) -> str:
        """The prompt's text, or the default one. Raises if it holds a special token."""
        if prompt is None:
            return DEFAULT_PROMPT if self.is_chat else self._task
        for token in self._special.values() if self.is_chat or self._task else ():
            if token in prompt:
                raise RaycapError(
                    f"prompt: holds the model's own token {token}. Give the instruction alone: "
                    "raycap adds the image and the chat template."
                )
        return prompt

    def plain_text(self, prompt: str | None) -> str | None:
        """The processor's `text`, for a model without a chat template.

        A processor adds image tokens only to a text, so such a model gets even an empty one.
        """
        text = self._before_task + self.resolve(prompt)
        return text if text or self.image_token is not None else None

    def inputs(self, image: Image.Image, prompt: str | None) -> dict[str, Tensor]:
        """For the model's own `forward` or `generate`: a batch of one, up to the caption."""
        scale = _SMALLEST_SIDE / min(image.size)
        if scale > 1:
            image = image.resize((round(image.width * scale), round(image.height * scale)))
        if self.is_chat:
            inputs = self.processor.apply_chat_template(
                [_question(self.resolve(prompt), image)],
                add_generation_prompt=True,
                tokenize=True,
                return_dict=True,
                return_tensors="pt",
            )
        else:
            text = self.plain_text(prompt)
            with explained(f"The model's processor fails on an image with the prompt {text!r}"):
                inputs = self.processor(images=image, text=text, return_tensors="pt")
        inputs.pop("labels", None)  # PaliGemma's processor adds them unasked.
        return {name: value for name, value in inputs.items() if isinstance(value, Tensor)}

    def image_span(self, inputs: dict[str, Tensor]) -> slice:
        """From the first image token of those inputs to the last."""
        [ids] = inputs["input_ids"].tolist()
        places = [place for place, token in enumerate(ids) if token == self.image_token]
        return slice(places[0], places[-1] + 1)

    def encode(self, caption: str) -> list[int]:
        """Its tokens and the end token. Text that looks like a special token stays text."""
        text = self.lead + caption.strip()
        ids = self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)
        return [*ids, self.ends[0]]

    def decode(self, tokens: list[int]) -> str:
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return str(self.tokenizer.decode(tokens, **options))

    @cached_property
    def never_written(self) -> list[int]:
        return sorted(self._special.keys() - {self.ends[0]})

    @cached_property
    def _special(self) -> dict[int, str]:
        added = self.tokenizer.added_tokens_decoder.items()
        return {n: token.content for n, token in added if token.special or n == self.image_token}

    def _around_a_caption(self) -> tuple[str, int | None]:
        answer = {"role": "assistant", "content": [{"type": "text", "text": _MARK}]}
        question = _question(DEFAULT_PROMPT)
        asked = self.processor.apply_chat_template([question], add_generation_prompt=True)
        before, _, after = self.processor.apply_chat_template([question, answer]).rpartition(_MARK)
        lead = before.removeprefix(asked) if before.startswith(asked) else ""
        closing = self.tokenizer.encode(after, add_special_tokens=False)
        return lead, next((token for token in closing if token in self._special), None)


def _question(text: str, image: Image.Image | None = None) -> dict[str, Any]:
    picture = {"type": "image", "image": image} if image else {"type": "image"}
    return {"role": "user", "content": [picture, {"type": "text", "text": text}]}


# Loading with transformers. Errors call the model by `name`.


def trusts_remote_code() -> bool:
    return os.environ.get(_TRUST_VARIABLE) == "1"


def _stated_config(folder: Path, name: str) -> dict[str, Any]:
    file = Location.of(folder / "config.json")
    if not file.is_file():
        raise RaycapError(f"{name}: is no transformers model, as it has no config.json.")
    stated = file.read_json()
    return stated if isinstance(stated, dict) else {}


def read_config(folder: Path, name: str) -> Any:
    stated = _stated_config(folder, name)
    is_native = str(stated.get("model_type")) in transformers.CONFIG_MAPPING
    trust = trusts_remote_code()
    if "auto_map" in stated and not (is_native or trust):
        raise RaycapError(
            f"{name}: needs to run Python code of its own, which could do anything on this "
            f"machine. If you trust it, set {_TRUST_VARIABLE}=1."
        )
    with explained(f"{name}: transformers cannot read its config.json"):
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust)


def load_processor(folder: Path, name: str) -> Any:
    trust = trusts_remote_code()
    with explained(f"{name}: its processor cannot load"):
        return transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=trust)


def outline_network(folder: Path, name: str) -> Any:
    """The model without its weights, which takes no memory. Raises if raycap cannot load it."""
    own_classes = _stated_config(folder, name).get("auto_map")
    if not own_classes or "AutoModelForImageTextToText" in own_classes:
        return _outline(folder, name)
    # Some such models also load into transformers' classes. For the rest, trust would not help.
    try:
        network = _outline(folder, name)
        load_processor(folder, name)
    except RaycapError as error:
        raise RaycapError(
            f"{name}: was published for Python code of its own, which AutoModelForImageTextToText "
            "cannot load. Name a version that was converted for transformers, such as "
            "florence-community/Florence-2-base or OpenGVLab/InternVL3-1B-hf."
        ) from error
    return network


def _outline(folder: Path, name: str) -> Any:
    config = read_config(folder, name)
    try:
        with torch.device("meta"):
            return transformers.AutoModelForImageTextToText.from_config(
                config, trust_remote_code=trusts_remote_code()
            )
    except ValueError:
        raise RaycapError(
            f"{name}: is a {config.model_type} model, which writes no text about images. raycap "
            "takes its own models, and those that AutoModelForImageTextToText loads."
        ) from None


def load_network(folder: Path, dtype: str, name: str) -> Any:
    options = {"dtype": getattr(torch, dtype), "trust_remote_code": trusts_remote_code()}
    return load_pretrained(transformers.AutoModelForImageTextToText, folder, name, **options)


def add_adapters(network: Any, config: VLMConfig) -> Any:
    """Add LoRA to the language model's linear layers, and return peft's wrapper, which can merge.

    The adapters are in fp32, so a bf16 network then needs autocast.
    """
    from peft import LoraConfig, LoraModel
    from peft.tuners.lora import LoraLayer
    from transformers.pytorch_utils import Conv1D  # GPT-2's linear layer.

    decoder, vision = network.get_decoder(), network.get_encoder("image")
    excluded = {network.get_output_embeddings()}
    if vision not in (network, decoder):
        excluded.update(vision.modules())
    layers = {
        name: module
        for name, module in decoder.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and module not in excluded
    }
    if not layers:
        raise RaycapError(f"{config.name}: its language model has no linear layer for LoRA.")
    settings = LoraConfig(
        r=config.rank,
        lora_alpha=config.alpha or 2 * config.rank,
        lora_dropout=config.dropout,
        target_modules=list(layers),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in layers.values()),
    )
    wrapper = LoraModel(decoder, settings, "default")
    for weights in decoder.parameters():
        if weights.requires_grad:  # In bf16, small updates would round to nothing.
            weights.data = weights.data.float()
    for module in decoder.modules():
        if isinstance(module, LoraLayer):  # autocast would only cast the inputs back.
            module.cast_input_dtype_enabled = False
    return wrapper
