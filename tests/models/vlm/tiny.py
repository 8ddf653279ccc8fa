"""Tiny random models of several architectures, saved as transformers saves real ones."""

import functools
import os
from pathlib import Path

import numpy as np
import torch
import transformers as t
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from raycap.config import EncoderConfig
from raycap.models.vlm.config import VLMConfig
from raycap.models.vlm.encoder import VLMEncoder
from raycap.models.vlm.model import VLM
from raycap.text.word_counts import WordRoles

SIZE = 64
TEXT = """What does this image show? Answer in one sentence. User: Assistant:
A dog runs on the green grass. Two small children play with a red ball, and a man in a
blue shirt watches. It is Mr. 3.5 long."""
IMAGE, END = "<image>", "<end>"
SPECIAL = ["<pad>", "<s>", END, IMAGE, "<open>", "<close>", "<video>"]
SPECIAL += ["<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 2, "image_size": 32, "patch_size": 8}
SQUARE = {"height": 32, "width": 32}
# BART's generation settings, as Florence-2 was published with them.
FLORENCE = {"decoder_start_token_id": 2, "forced_bos_token_id": 1, "forced_eos_token_id": 2}
FLORENCE |= {"no_repeat_ngram_size": 3, "num_beams": 3, "early_stopping": True}


def chat_template(image):
    return (
        "<s>{% for m in messages %}{{ m.role | capitalize }}:{% for part in m.content %}"
        "{% if part.type == 'image' %}" + image + "{% else %} {{ part.text }}{% endif %}"
        "{% endfor %}<end>\n{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
    )


def tokenizer(around="$A", **named):
    backend = Tokenizer(models.BPE())
    if around != "$A":
        marks = [("<s>", 1), (END, 2)]
        backend.post_processor = processors.TemplateProcessing(around, special_tokens=marks)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([TEXT], trainer)
    tokens = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": END}
    return t.TokenizersBackend(tokenizer_object=backend, **tokens, extra_special_tokens=named)


def language(words, **more):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 16}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.2}
    tokens = {"vocab_size": len(words) + 3, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return sizes | heads | tokens | more


def idefics3():
    """SmolVLM's: a fixed number of image tokens."""
    side, words = {"longest_edge": 32}, tokenizer()
    images = t.Idefics3ImageProcessor(size={"longest_edge": 64}, max_image_size=side)
    processor = t.Idefics3Processor(images, words, 4, chat_template=chat_template(IMAGE))
    text = language(words, model_type="llama")
    config = {"vision_config": VISION, "text_config": text, "scale_factor": 2, "pad_token_id": 0}
    return processor, t.Idefics3Config(**config, image_token_id=3)


def smolvlm2():
    """Its processor needs num2words."""
    side, words = {"longest_edge": 32}, tokenizer()
    images = t.SmolVLMImageProcessor(size={"longest_edge": 64}, max_image_size=side)
    processor = t.SmolVLMProcessor(
        images, words, t.SmolVLMVideoProcessor(), 4, chat_template(IMAGE)
    )
    text = language(words, model_type="llama")
    config = {"vision_config": VISION, "text_config": text, "scale_factor": 2, "pad_token_id": 0}
    return processor, t.SmolVLMConfig(**config, image_token_id=3)


def internvl():
    """Its processor cuts up to 12 tiles, whatever the image processor's own switch says."""
    marks = {"start_image_token": "<open>", "end_image_token": "<close>"}
    words = tokenizer(context_image_token=IMAGE, video_token="<video>", **marks)
    images = t.GotOcr2ImageProcessor(size=SQUARE, crop_to_patches=False, max_patches=12)
    processor = t.InternVLProcessor(
        images, words, t.InternVLVideoProcessor(), 4, chat_template(IMAGE)
    )
    text = language(words, model_type="qwen2")
    return processor, t.InternVLConfig(
        vision_config=VISION, text_config=text, image_token_id=3, image_seq_length=4
    )


def onevision():
    """Grids of up to 6 by 6 tiles, which both its processor and its config list."""
    words = tokenizer(image_token=IMAGE, video_token="<video>")
    grids = [[32 * rows, 32 * columns] for rows in range(1, 7) for columns in range(1, 7)]
    images = t.LlavaOnevisionImageProcessor(size=SQUARE, image_grid_pinpoints=grids)
    processor = t.LlavaOnevisionProcessor(
        images, words, t.LlavaOnevisionVideoProcessor(), 16, "full", chat_template(IMAGE)
    )
    return processor, t.LlavaOnevisionConfig(
        vision_config=VISION | {"model_type": "siglip_vision_model", "vision_use_head": False},
        text_config=language(words, model_type="qwen2"),
        image_token_index=3,
        video_token_index=6,
        image_grid_pinpoints=grids,
    )


def qwen(version="Qwen2_5_VL", **vision):
    """As many image tokens as the image's size needs, with positions on three axes."""
    words = tokenizer(image_token=IMAGE, video_token="<video>")
    images = t.Qwen2VLImageProcessor(patch_size=8, min_pixels=256, max_pixels=10**6)
    processor = getattr(t, f"{version}Processor")(
        images, words, t.Qwen2VLVideoProcessor(), chat_template(f"<open>{IMAGE}<close>")
    )
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    vision |= {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    config = getattr(t, f"{version}Config")(
        vision_config=vision | {"patch_size": 8, "out_hidden_size": 32, "initializer_range": 0.2},
        text_config=language(words, rope_parameters=rope),
        image_token_id=3,
        video_token_id=6,
        vision_start_token_id=4,
        vision_end_token_id=5,
    )
    return processor, config


def qwen3():
    """Image features also enter its later layers."""
    return qwen("Qwen3VL", deepstack_visual_indexes=[0], num_position_embeddings=16)


def llava(**text):
    words = tokenizer(image_token=IMAGE)
    images = t.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=SQUARE)
    processor = t.LlavaProcessor(
        images, words, 8, "default", chat_template(IMAGE), num_additional_image_tokens=1
    )
    config = t.LlavaConfig(
        vision_config=VISION | {"model_type": "clip_vision_model"},
        text_config=language(words, **{"model_type": "llama"} | text),
        image_token_index=3,
        vision_feature_layer=-1,
    )
    return processor, config


def gemma3():
    """Its image tokens see each other."""
    words = tokenizer(image_token=IMAGE, boi_token="<open>", eoi_token="<close>")
    images = t.Gemma3ImageProcessor(size=SQUARE)
    processor = t.Gemma3Processor(images, words, chat_template("<open>"), image_seq_length=4)
    tokens = {"image_token_index": 3, "boi_token_index": 4, "eoi_token_index": 5}
    text = language(words, layer_types=["full_attention"] * 2)
    return processor, t.Gemma3Config(
        text_config=text, vision_config=VISION, mm_tokens_per_image=4, **tokens
    )


def blip():
    """No chat template, and cross-attention."""
    words = tokenizer()
    processor = t.BlipProcessor(t.BlipImageProcessor(size=SQUARE), words)
    text = language(words, sep_token_id=2, encoder_hidden_size=16)
    return processor, t.BlipConfig(
        text_config=text, vision_config=VISION | {"initializer_range": 0.2}
    )


def pix2struct():
    """An encoder and a decoder."""
    words = tokenizer()
    processor = t.Pix2StructProcessor(t.Pix2StructImageProcessor(max_patches=16), words)
    sizes = {"hidden_size": 32, "d_kv": 16, "d_ff": 32}
    text = {"vocab_size": len(words), "num_layers": 1, "num_heads": 2, "eos_token_id": 2}
    vision = sizes | {"num_hidden_layers": 1, "num_attention_heads": 2}
    return processor, t.Pix2StructConfig(text_config=sizes | text, vision_config=vision)


def florence2():
    """An encoder and a decoder, which is given a task and must begin with <s>."""
    words = tokenizer("<s> $A <end>", image_token=IMAGE)
    images = t.CLIPImageProcessor(size=SQUARE, do_center_crop=False, image_seq_length=17)
    stages = {"depths": [1], "embed_dim": [16], "num_heads": [2], "num_groups": [2]}
    patches = {"patch_size": [8], "patch_stride": [8], "patch_padding": [0]}
    vision = stages | patches | {"patch_prenorm": [False], "window_size": 4, "projection_dim": 32}
    text = {"model_type": "bart", "vocab_size": len(words), "d_model": 32, "init_std": 0.2}
    for half in ("encoder", "decoder"):
        text |= {f"{half}_layers": 1, f"{half}_attention_heads": 2, f"{half}_ffn_dim": 32}
    text |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 2}
    config = t.Florence2Config(vision_config=vision, text_config=text, image_token_id=3)
    return t.Florence2Processor(images, words), config


def paligemma():
    """It is given a task, whose tokens all see each other."""
    words = tokenizer(image_token=IMAGE)
    images = t.SiglipImageProcessor(size=SQUARE, image_seq_length=16)
    processor = t.PaliGemmaProcessor(images, words)
    text = language(words, model_type="gemma", tie_word_embeddings=False)
    return processor, t.PaliGemmaConfig(
        vision_config=VISION | {"vision_use_head": False},
        text_config=text,
        image_token_index=3,
        vocab_size=text["vocab_size"],
        projection_dim=32,
        tie_word_embeddings=False,  # With random weights it would only repeat its last input.
    )


def blip2(kind="opt"):
    """Its language model generates. OPT ends at a line break, which its tokenizer does not know."""
    words = tokenizer("<s> $A" if kind == "opt" else "$A <end>")
    processor = t.Blip2Processor(t.BlipImageProcessor(size=SQUARE), words, num_query_tokens=4)
    [line_break] = words.encode("\n", add_special_tokens=False)
    opt = {"hidden_size": 32, "word_embed_proj_dim": 32, "ffn_dim": 32, "num_hidden_layers": 1}
    opt |= {"num_attention_heads": 2, "init_std": 0.2, "eos_token_id": line_break}
    t5 = {"d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    t5 |= {"decoder_start_token_id": 0, "eos_token_id": 2}
    text = {"model_type": kind, "vocab_size": len(words), "pad_token_id": 0, "bos_token_id": 1}
    queries = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    return processor, t.Blip2Config(
        vision_config=VISION | {"initializer_range": 0.2},
        qformer_config=queries | {"num_attention_heads": 2, "initializer_range": 0.2},
        text_config=text | (opt if kind == "opt" else t5),
        num_query_tokens=4,
        image_token_index=3,
        initializer_range=0.2,
    )


def git():
    """It reads the image without any token for it."""
    words = tokenizer("<s> $A <end>")
    images = t.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=SQUARE)
    return t.GitProcessor(images, words), t.GitConfig(vision_config=VISION, **language(words))


ARCHITECTURES = {one.__name__: one for one in (idefics3, qwen, llava)}
FAST = list(ARCHITECTURES)
ARCHITECTURES |= {one.__name__: one for one in (qwen3, gemma3, blip, pix2struct)}
ARCHITECTURES["windowed"] = functools.partial(llava, model_type="mistral", sliding_window=50)
# These differ from the above in how they are asked, and in the settings they were published with.
NAMED = {x.__name__: x for x in (smolvlm2, internvl, onevision, florence2, paligemma, blip2, git)}
NAMED["blip2_t5"] = functools.partial(blip2, "t5")


@functools.cache
def saved(name, sharpness=1):
    """LoRA leaves the output layer frozen, so only a sharp one can become sure of a caption."""
    folder = Path(os.environ["RAYCAP_MODELS"], f"tiny-{sharpness}", name)
    processor, config = (ARCHITECTURES | NAMED)[name]()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        network = t.AutoModelForImageTextToText.from_config(config)
        for weights in network.parameters():
            if not weights.any():  # Some connectors start at zero, and would hide the image.
                torch.nn.init.normal_(weights, std=0.1)
    if sharpness != 1:
        network.get_output_embeddings().weight.data *= sharpness
    if name == "florence2":
        network.generation_config.update(**FLORENCE)
    network.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def build(name, /, **settings):
    """An encoder, and a model whose adapters have already changed something."""
    config = VLMConfig(**{"family": "vlm", "name": str(saved(name)), "rank": 2} | settings)
    encoder = VLMEncoder.from_config(EncoderConfig(size=SIZE, int8=False), config)
    torch.manual_seed(0)
    model = VLM(config, encoder.backbone, WordRoles.shipped(), max_tokens=12)
    for name, weights in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weights, std=0.05)
    return encoder, model.eval()


def photos():
    random = np.random.default_rng(0)
    colours = (random.integers(256, size=(3, 3, 3), dtype="u1") for _ in range(3))
    sizes = (64, 64), (96, 32), (32, 48)
    return [Image.fromarray(x).resize(size) for x, size in zip(colours, sizes, strict=True)]


def encoded(encoder):
    return encoder.encode([encoder.transform(photo) for photo in photos()])
