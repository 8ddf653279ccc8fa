"""Models without a chat template, against transformers' own use of each."""

import re

import pytest
import torch
import transformers

from raycap import Captioner, RaycapError
from raycap.text.tokens import whole_sentences
from tests.models.vlm.test_paths import NEUTRAL, batch_of, exported
from tests.models.vlm.tiny import build, encoded, photos, saved

CAPTION = "A dog runs."
# What each model's documentation gives its processor for a caption.
TEXTS = {"florence2": "<CAPTION>", "paligemma": "<image>caption en"}
TEXTS |= {"blip2": None, "blip2_t5": "", "git": None}


@pytest.fixture(scope="module", params=TEXTS)
def tuned(request, tmp_path_factory):
    encoder, model = build(request.param)
    folder = tmp_path_factory.mktemp("export")
    return request.param, model, encoded(encoder), folder, *exported(encoder, model, folder)


def own_caption(name, processor, network, photo, template, **options):
    """By the model's `generate`, with the tokens ruled out that raycap never writes."""
    inputs = processor(images=photo, text=TEXTS[name], return_tensors="pt")
    inputs.pop("labels", None)
    given = {"florence2": 2, "paligemma": len(inputs.get("input_ids", [[]])[0]), "blip2": 5}
    start = given.get(name, 1)

    def allowed(_, so_far):
        if len(so_far) < start:
            return [processor.tokenizer.bos_token_id]
        banned = template.never_written + template.ends * (len(so_far) == start)
        return [token for token in range(len(processor.tokenizer)) if token not in banned]

    limit = 12 + (name == "florence2")
    [ids] = network.generate(
        **inputs, prefix_allowed_tokens_fn=allowed, max_new_tokens=limit, **options
    )
    text = processor.decode(ids[start:], skip_special_tokens=True)
    return whole_sentences(text, 50, was_cut=ids[-1] not in template.ends)


def own_logits(name, processor, network, photo):
    """For the caption's tokens and the end token, from the labels that the model is trained on."""
    ids = [*processor.tokenizer.encode(CAPTION, add_special_tokens=False), 2]
    if name == "paligemma":
        inputs = processor(images=photo, text=TEXTS[name], suffix=CAPTION, return_tensors="pt")
    elif name in ("florence2", "blip2_t5"):
        inputs = processor(images=photo, text=TEXTS[name], return_tensors="pt")
        labels = processor.tokenizer(CAPTION, return_tensors="pt").input_ids
        return ids, network(**inputs, labels=labels).logits[0, -len(ids) :]
    else:
        text = CAPTION + "<end>" * (name == "blip2")
        inputs = processor(images=photo, text=text, return_tensors="pt")
    assert inputs.input_ids[0, -len(ids) :].tolist() == ids
    return ids, network(**inputs).logits[0, -1 - len(ids) : -1]


def test_the_loss_is_that_of_the_models_own_forward_and_has_gradients(tuned):
    name, model, features, _, processor, network = tuned
    ids, logits = own_logits(name, processor, network, photos()[0])
    expected = -logits.log_softmax(-1)[range(len(ids)), ids].sum().item()
    total, count = model(*batch_of(model, features[:1], [[CAPTION, CAPTION]]))["caption"]
    assert (total.item(), count) == (pytest.approx(2 * expected, rel=1e-3), 2 * len(ids))
    total.backward()
    assert all(x.grad is not None for x in model.parameters() if x.requires_grad)


def test_the_saved_model_and_its_export_write_the_same(tuned):
    name, model, _, folder, processor, network = tuned
    expected = [own_caption(name, processor, network, x, model.template) for x in photos()]
    assert [x.caption for x in Captioner.load(folder / "model").caption(photos())] == expected


@pytest.mark.parametrize("name", ["florence2", "paligemma"])
def test_a_model_as_it_is_gets_its_task(name):
    processor = transformers.AutoProcessor.from_pretrained(saved(name))
    network = transformers.AutoModelForImageTextToText.from_pretrained(saved(name))
    template, plainly = build(name)[1].template, {"num_beams": 1, "no_repeat_ngram_size": 0}
    network.generation_config.forced_eos_token_id = None
    expected = [own_caption(name, processor, network, x, template, **plainly) for x in photos()]
    captioner, settings = Captioner.load(saved(name)), {"skeleton_beam": 1, "sentences": 50}
    assert [x.caption for x in captioner.caption(photos(), **settings, max_tokens=12)] == expected
    with pytest.raises(RaycapError, match="own token <image>"):
        captioner.caption(photos(), prompt="<image>describe en")


def test_a_prompt_that_the_processor_refuses_is_named():
    with pytest.raises(RaycapError, match="prompt '<CAPTION> please': Task token"):
        Captioner.load(saved("florence2")).caption(photos()[0], prompt="<CAPTION> please")


def test_beams_end_where_the_model_does_and_score_what_training_would(tuned):
    _, model, features, *_ = tuned
    end, row = model.template.ends[-1], torch.tensor(features[:1])

    def ending_soon(_, __, logits):
        logits[..., end] = logits.amax(-1) + 1

    with model.network.get_output_embeddings().register_forward_hook(ending_soon), torch.no_grad():
        steering = model._steering(NEUTRAL.updated(skeleton_beam=3))
        [[[(ids, score)]]] = model.path.generate(row, [steering], 1)
        [logits] = model.path.logits(row, [[[*ids, end]]], None)
    log_p = logits.log_softmax(-1)
    alone = log_p[range(len(ids)), ids].sum() + log_p[-1, model.template.ends].logsumexp(0)
    assert len(ids) < model.max_tokens and score == pytest.approx(alone.item(), abs=1e-3)


def test_the_exported_readme_prints_the_caption_alone(tuned, monkeypatch, capsys):
    name, model, _, folder, _, network = tuned
    [code] = re.findall(r"```python\n(.*?)```", (folder / "merged/README.md").read_text(), re.S)
    monkeypatch.chdir(folder)
    photos()[1].save("photo.jpg", "PNG")
    capsys.readouterr()
    names = {}
    exec(code.replace("path/to/this/folder", "merged"), names)
    assert (names["prompt"] or None) == (TEXTS[name] or None)
    printed = capsys.readouterr().out.strip()
    assert printed and "caption en" not in printed
    assert printed in names["processor"].decode(names["output"][0], skip_special_tokens=True)
    writer = network.language_model if name.startswith("blip2") else network
    assert writer.generation_config.eos_token_id == model.template.ends
