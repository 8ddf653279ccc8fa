"""Both paths against the model's own `forward` and `generate`, as an exported model runs them."""

import gc
import re
import weakref

import numpy as np
import pytest
import torch
import transformers
from torch.nn import functional as F

from raycap.cli.tools import export
from raycap.config import DecodeConfig, Phase
from raycap.data.loader import Batch
from raycap.models.folder import ModelFolder
from raycap.storage import Location
from raycap.text.decompose import Decomposition, ParsedCaption
from raycap.text.tokens import whole_sentences
from tests.models.vlm.tiny import ARCHITECTURES, FAST, build, encoded, photos

PROMPT = "Two children."
CAPTIONS = [["A dog runs.", "Röte, at -10°C!", "a"], ["犬が走る。"], ["A red ball.", "It is a dog"]]
PLAIN = ["qwen3", "gemma3", "windowed"]
CHAT = [*FAST, "smolvlm2", "internvl", "onevision", *PLAIN]
NEUTRAL = DecodeConfig(
    no_repeat=0, skeleton_beam=1, skeleton_gamma=0, attribute_gamma=0, sentences=50
)


def batch_of(model, features, captions=CAPTIONS, advantages=None):
    rows = [[ParsedCaption(Decomposition.flat([]), written=x) for x in group] for group in captions]
    return Batch(features, model.collator(99)(rows), advantages=advantages), torch.tensor(features)


def exported(encoder, model, folder):
    base = Location.of(encoder.backbone.folder)
    ModelFolder(Location.of(folder / "model")).save(model, base, NEUTRAL)
    out = str(folder / "merged")
    export(str(folder / "model"), out)
    network = transformers.AutoModelForImageTextToText.from_pretrained(out)
    return transformers.AutoProcessor.from_pretrained(out), network


def conversation(processor, photo, caption=None):
    content = [{"type": "image", "image": photo}, {"type": "text", "text": PROMPT}]
    turns = [{"role": "user", "content": content}]
    if caption:
        turns.append({"role": "assistant", "content": [{"type": "text", "text": caption}]})
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return processor.apply_chat_template(turns, add_generation_prompt=not caption, **options)


@pytest.fixture(scope="module", params=CHAT)
def pair(request, tmp_path_factory):
    encoder, model = build(request.param, prompt=PROMPT)
    assert encoder.backbone.is_fast == (request.param not in PLAIN)
    return model, encoded(encoder), *exported(encoder, model, tmp_path_factory.mktemp("export"))


def test_the_loss_is_that_of_the_models_own_forward(pair):
    model, features, processor, network = pair
    expected, bounded, tokens = [], [], 0
    for photo, group in zip(photos(), CAPTIONS, strict=True):
        for caption in group:
            inputs = conversation(processor, photo, caption)
            labels = inputs["input_ids"].clone()
            labels[:, : conversation(processor, photo)["input_ids"].shape[1]] = -100
            labels[:, labels[0].tolist().index(2) + 1 :] = -100  # What follows the end token.
            count = int((labels >= 0).sum())
            output = network(**inputs, labels=labels)
            expected.append(output.loss.item() * count)
            by_token = F.cross_entropy(output.logits[0, :-1], labels[0, 1:], reduction="none")
            bounded.append(by_token.clamp(max=7).sum().item())
            tokens += count
    total, count = model(*batch_of(model, features))["caption"]
    assert (total.item(), count) == (pytest.approx(sum(expected), rel=2e-4), tokens)
    advantages = np.array([1, -2, 0, 3, 0.5, 1], "f4")
    total, _ = model(*batch_of(model, features, advantages=advantages))["caption"]
    losses = np.where(advantages < 0, bounded, expected)
    assert total.item() == pytest.approx(advantages @ losses, rel=1e-3)


def test_greedy_captions_are_those_of_its_own_generate(pair):
    model, features, processor, network = pair
    banned = [
        *model.template.never_written,
        *range(len(processor.tokenizer), 3 + len(processor.tokenizer)),
    ]
    expected = []
    for photo in photos():
        inputs = conversation(processor, photo)
        [ids] = network.generate(**inputs, suppress_tokens=banned, min_new_tokens=1)
        written = ids[inputs["input_ids"].shape[1] :]
        text = processor.decode(written, skip_special_tokens=True)
        expected.append(whole_sentences(text, 50, was_cut=written[-1] != 2))
    assert len(set(expected)) > 1
    assert [found.text for found in model.generate_best(features, NEUTRAL)] == expected


@pytest.mark.parametrize("name", FAST)
@pytest.mark.parametrize("sampled", [False, True])
def test_each_beam_and_sample_scores_what_it_would_alone(name, sampled):
    encoder, model = build(name)
    features = torch.tensor(encoded(encoder))
    # With a likelier end token, images leave the search at different steps.
    model.head.bias = torch.nn.Parameter(4 * torch.eye(model.head.out_features)[2])
    steering = model._steering(NEUTRAL.updated(skeleton_beam=4, top_p=float(sampled)))
    with torch.no_grad():
        [found] = model.path.generate(features, [steering], 3)
    checked = set()
    for row, group in zip(features, found, strict=True):
        for ids, score in group:
            if len(ids) < steering.max_tokens:
                [logits] = model.path.logits(row[None], [[[*ids, 2]]], None)
                alone = logits.log_softmax(-1)[range(len(ids) + 1), [*ids, 2]].sum()
                assert score == pytest.approx(alone.item(), abs=1e-3)
                checked.add(len(ids))
    assert len(checked) > 1


def test_a_grid_equals_its_settings_one_by_one():
    encoder, model = build("qwen")
    features = encoded(encoder)
    assert (features[:, :, -4].sum(1)).tolist() == [16, 12, 6]
    grid = [NEUTRAL.updated(skeleton_beam=2, skeleton_gamma=x) for x in (-3, 0, 3)]
    together = [[x.text for x in some] for some in model.generate_grid(features, grid)]
    alone = [[model.generate_best(row[None], one)[0].text for row in features] for one in grid]
    assert together == alone and together[0] != together[2]


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_architecture_learns_and_generates(name, capsys):
    encoder, model = build(name, rank=8)
    assert ("takes the plain path, as" in capsys.readouterr().err) == (name not in FAST)
    features, texts = encoded(encoder)[:2], ["A dog runs.", "A dog runs."]
    batch = batch_of(model, features, [[text] for text in texts])
    optimizer = torch.optim.Adam([x for x in model.parameters() if x.requires_grad], 0.02)
    losses = []
    for _ in range(12):
        losses.append(model.train()(*batch)["caption"][0])
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < 0.9 * losses[0]
    assert all("lora_" in key for key in model.trained_state_dict())
    for settings in (NEUTRAL.updated(skeleton_beam=2), NEUTRAL.for_sampling(1)):
        found = model.eval().generate(features, settings, 2)
        assert all(group and np.isfinite(group[0].score) for group in found) and len(found) == 2
    placeholder = batch_of(model, np.zeros_like(features[:1]), [[""]])
    assert model(*placeholder)["caption"][0].isfinite()


@pytest.mark.parametrize("name", ["blip", "pix2struct"])
def test_without_a_chat_template_training_scores_what_generate_writes(name):
    encoder, model = build(name)
    features = torch.tensor(encoded(encoder)[:1])
    with torch.no_grad():
        [[[(ids, score)]]] = model.path.generate(features, [model._steering(NEUTRAL)], 1)
    ids += [2] * (len(ids) < model.max_tokens)
    [logits] = model.path.logits(features, [[ids]], None)
    assert logits.log_softmax(-1)[range(len(ids)), ids].sum().item() == pytest.approx(score, 1e-3)


def test_checkpointing_and_bfloat16_give_nearly_the_same_gradients():
    def gradients(**settings):
        encoder, model = build("qwen", **settings)
        assert encoder.backbone.is_fast
        model.configure(Phase(), [])
        calls, layer = [], model.decoder.layers[0].mlp
        layer.register_forward_pre_hook(lambda *_: calls.append(1))
        loss, _ = model.train()(*batch_of(model, encoded(encoder)[:2], CAPTIONS[:2]))["caption"]
        loss.backward()
        assert len(calls) == 1 + model.config.gradient_checkpointing
        return torch.cat([x.grad.flatten() for x in model.parameters() if x.requires_grad])

    expected = gradients()
    torch.testing.assert_close(gradients(gradient_checkpointing=True), expected)
    large = gradients(gradient_checkpointing=True, dtype="bfloat16")
    assert large.dtype == torch.float32 and torch.cosine_similarity(large, expected, 0) > 0.98


@pytest.mark.parametrize("name", ["qwen", "blip"])
def test_a_dropped_model_frees_its_base_weights_at_once(name):
    encoder, model = build(name)
    model(*batch_of(model, encoded(encoder)[:1], CAPTIONS[:1]))
    weights = weakref.ref(model.decoder.get_input_embeddings().weight)
    gc.collect()  # Loading leaves cycles of transformers' own.
    gc.disable()
    try:
        del model
        assert weights() is None
    finally:
        gc.enable()


def test_a_caption_that_looks_like_a_special_token_is_text():
    _, model = build("idefics3")
    ids = model.template.encode("An <image> and <end>")
    assert model.template.decode(ids) == " An <image> and <end>" and ids.count(2) == 1


def test_the_exported_readme_captions_as_raycap_does(tmp_path, monkeypatch, capsys):
    encoder, model = build("qwen", prompt='Say "dog"\n```\nimport os')
    model.max_tokens = 3
    exported(encoder, model, tmp_path)
    [code] = re.findall(r"```python\n(.*?)```", (tmp_path / "merged/README.md").read_text(), re.S)
    monkeypatch.chdir(tmp_path)
    photos()[1].save("photo.jpg", "PNG")
    capsys.readouterr()  # What `export` printed.
    names = {}
    exec(code.replace("path/to/this/folder", "merged"), names)
    assert names["prompt"] == model.config.prompt
    expected = model.generate_best(encoded(encoder), NEUTRAL)[1].text
    assert whole_sentences(capsys.readouterr().out, 50, was_cut=True) == expected
