"""`Captioner.caption` on a pretrained model, against transformers' batched `generate`."""

import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import transformers
from PIL import Image

from benchmarks.speed.timing import Options, Result, cpu_instructions, interleaved
from raycap.captioner import Captioner
from raycap.data.scenes import write_scenes
from raycap.models.devices import runs_on_bf16_cpu
from raycap.models.hub import hub_file
from raycap.models.vlm.backbone import DEFAULT_PROMPT
from raycap.models.vlm.config import VLMConfig
from raycap.models.vlm.model import DEFAULT_MAX_TOKENS

MODEL = VLMConfig(family="vlm")


class Transformers:
    """One batch, one tile an image, raycap's prompt and beams, and an end at a full stop."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        options = {"do_image_splitting": False, "padding_side": "left"}
        self.processor = transformers.AutoProcessor.from_pretrained(folder, **options)
        dtype = torch.bfloat16 if device.type == "cuda" or runs_on_bf16_cpu() else torch.float32
        auto: Any = transformers.AutoModelForImageTextToText
        self.model = auto.from_pretrained(folder, dtype=dtype).to(device)

    @torch.inference_mode()
    def caption(self, files: list[Path]) -> list[str]:
        content = [{"type": "image"}, {"type": "text", "text": DEFAULT_PROMPT}]
        chat, tokenizer = [{"role": "user", "content": content}], self.processor.tokenizer
        prompt = self.processor.apply_chat_template(chat, add_generation_prompt=True)
        images = [[Image.open(file).convert("RGB")] for file in files]
        inputs = self.processor(text=len(files) * [prompt], images=images, return_tensors="pt")
        output = self.model.generate(
            **inputs.to(self.model.device, self.model.dtype),
            num_beams=MODEL.untrained_decoding.skeleton_beam,
            length_penalty=0.0,
            max_new_tokens=DEFAULT_MAX_TOKENS,
            eos_token_id=tokenizer.convert_tokens_to_ids([".", "<end_of_utterance>"]),
        )
        written = output[:, inputs["input_ids"].shape[1] :]
        return [x.strip() for x in tokenizer.batch_decode(written, skip_special_tokens=True)]


def measure(options: Options) -> Result:
    captioner = Captioner.load(MODEL.name, device=str(options.device))
    plain = Transformers(hub_file(MODEL.name, "config.json").parent, options.device)
    with tempfile.TemporaryDirectory(prefix="raycap-bench-") as scratch:
        write_scenes(Path(scratch), 2 if options.quick else 8, seed=0)
        files = sorted(Path(scratch).rglob("*.png"))
        captioner.caption(files[:1])  # It loads the vision tower.
        plain.caption(files[:1])
        ours: list[str] = []
        theirs: list[str] = []
        sides = [
            lambda: ours.extend(x.caption for x in captioner.caption(files)),
            lambda: theirs.extend(plain.caption(files)),
        ]
        mine, baseline = interleaved([*sides], 1 if options.quick else 2, options.device)
    same = sum(a == b for a, b in zip(ours[: len(files)], theirs, strict=False))
    words = fmean(len(caption.split()) for caption in ours)
    equal = f"{same} of {len(files)} captions equal, of {words:.1f} words"
    notes = f"{MODEL.name}; {cpu_instructions()}; {equal}"
    return Result("images", len(files) / mine, len(files) / baseline, notes=notes)
