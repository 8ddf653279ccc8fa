"""A SigLIP whose weights are set by hand: a cosine says how well a text names an image's colour."""

import json
import math

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

COLOURS = {"red": (255, 0, 0), "green": (0, 255, 0), "blue": (0, 0, 255)}
POSITIONS, SIZE = 16, 16


def build_siglip(folder, by_hand=True):
    vocabulary = {word: n for n, word in enumerate(["<pad>", "<eos>", "<unk>", *COLOURS])}
    backend = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.post_processor = processors.TemplateProcessing("$A <eos>", None, [("<eos>", 1)])
    tokens = {"pad_token": "<pad>", "eos_token": "<eos>", "model_input_names": ["input_ids"]}
    transformers.TokenizersBackend(tokenizer_object=backend, **tokens).save_pretrained(folder)
    sizes = {"hidden_size": 8, "intermediate_size": 8}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.SiglipConfig(
        text_config=sizes | {"vocab_size": 6, "max_position_embeddings": POSITIONS},
        vision_config=sizes | {"image_size": SIZE, "patch_size": SIZE // 2},
    )
    torch.manual_seed(0)
    model = transformers.SiglipModel(config).requires_grad_(False)
    if by_hand:
        _set_weights(model)
    model.save_pretrained(folder)
    mean, std = (0.0, 1.0) if by_hand else (0.5, 0.5)
    settings = {"image_mean": [mean] * 3, "image_std": [std] * 3}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return folder


def _set_weights(model):
    """Both towers average their tokens. A colour is a direction that layer norm leaves alone."""
    for name, weights in model.named_parameters():
        weights.fill_(float("norm" in name and name.endswith("weight")))
    same = torch.eye(8)
    *colours, nothing = same[::2] - same[1::2]
    text, vision = model.text_model, model.vision_model
    text.embeddings.token_embedding.weight[3:] = torch.stack(colours)
    text.head.bias.copy_(1e-3 * nothing)
    vision.embeddings.patch_embedding.weight.copy_(torch.stack(colours, dim=1)[:, :, None, None])
    vision.head.attention.in_proj_weight[16:] = same
    attention = text.encoder.layers[0].self_attn
    for linear in (attention.v_proj, attention.out_proj, text.head, vision.head.attention.out_proj):
        linear.weight.copy_(same)
    model.logit_scale.fill_(math.log(100))
    model.logit_bias.fill_(-18)
