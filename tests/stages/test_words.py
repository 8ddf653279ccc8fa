"""From SigLIP's text tower to a model's word cosines."""

import shutil

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from raycap.config import DecodeConfig
from raycap.data.cache.files import CachedSample, ShardFiles, write_captions, write_features
from raycap.data.cache.index import DatasetIndex
from raycap.data.samples import Entry
from raycap.models.folder import ModelFolder
from raycap.models.outputs import Hypothesis
from raycap.models.vision.grid_encoder import GridEncoder
from raycap.models.vision.word_vectors import WordVectors
from raycap.recipes import load_config
from raycap.stages.prepare import words
from raycap.stages.prepare.stage import publish_encoder
from raycap.stages.settings import choose_for_data
from raycap.storage import Location, fingerprint
from raycap.text.decompose import Decomposition
from tests.datasets import InProcess, image_bytes, plan_of, small_config
from tests.tiny_siglip import COLOURS, SIZE, build_siglip
from tests.training.runner import Killed, run

PHASES = [{"epochs": 1}, {"name": "reward", "objective": "self_critical", "epochs": 1}]


@pytest.fixture
def siglip(tmp_path):
    return build_siglip(tmp_path / "siglip")


def config_of(siglip, recipe="best", **more):
    settings = {"encoder.name": str(siglip), "encoder.size": SIZE, "train.phases": PHASES}
    return small_config(recipe, **settings | {"train.batch_size": 4} | more)


def prepared(folder, config, colours=tuple(COLOURS), name="run", start=None):
    """A plan for plain images, each of whose two captions names its colour in another part."""
    cache, encoder = Location.of(folder / "cache"), GridEncoder.from_config(config.encoder)
    key, shards = fingerprint(colours, encoder.identity()), []
    for split, shown in {"train": 3 * colours, "val": colours}.items():
        shards.append(ShardFiles(cache / f"c{key}{split}", cache / f"f{key}{split}"))
        rows = []
        for number, colour in enumerate(shown):
            parses = [Decomposition(["wall"], [["a", colour]]), Decomposition([colour], [[]])]
            entry = Entry(number, "x.png", [parse.text() for parse in parses], split)
            rows.append(CachedSample(str(number), entry, parses))
        features = encoder.encode([encoder.transform(image_bytes(COLOURS[x])) for x in shown])
        write_captions(shards[-1].captions, rows, [])
        keyed = zip((row.key for row in rows), features, strict=True)
        write_features(shards[-1].features, keyed, encoder.shape(), [])
    index = DatasetIndex.of(key, shards, publish_encoder(encoder, cache), encoder.shape())
    file = words.prepare_words(config, index, cache, InProcess())
    return plan_of(config, index, folder / name, word_vectors=file, start=start)


def exported(plan, folder):
    saved = ModelFolder(Location.of(folder))
    saved.save(plan.best_model(), plan.data.encoder, DecodeConfig())
    return saved


@pytest.mark.parametrize("recipe", ["best", "large"])
def test_before_training_both_parts_know_which_word_fits_an_image(tmp_path, siglip, recipe):
    plan = prepared(tmp_path, config_of(siglip, recipe))
    decoder = plan.model_before(0).decoder
    embeddings = decoder.encode(plan.data.blocks("val")[0].read().features, 1).embeddings
    for part, vocabulary in decoder.vocabularies.items():
        cosines = getattr(decoder, part).cosines(embeddings)
        assert vocabulary.decode(cosines.argmax(1).tolist()) == list(COLOURS)
        assert not cosines[:, :3].any()  # The special tokens.


def test_a_captions_cosine_is_the_mean_of_those_that_the_decoder_adds(tmp_path, siglip):
    plan = prepared(tmp_path, config_of(siglip))
    model, features = plan.model_before(0), plan.data.blocks("val")[0].read().features
    decoder = model.decoder
    cosines = decoder.skeleton.cosines(decoder.encode(features, 1).embeddings)
    expected = cosines[:, decoder.vocabularies["skeleton"].encode(["red", "wall"])].mean(1)
    found = [model.word_cosine(x, Hypothesis.of_text("red wall", -1)) for x in features]
    assert found == pytest.approx(expected.tolist(), abs=1e-5)
    assert np.argmax(found) == list(COLOURS).index("red")
    assert model.word_cosine(features[0], Hypothesis.of_text("", -1)) == 0


def test_words_start_as_alike_as_siglip_finds_them(tmp_path, siglip):
    decoder = prepared(tmp_path, config_of(siglip)).model_before(0).decoder
    for part, vocabulary in decoder.vocabularies.items():
        model, ids = getattr(decoder, part), vocabulary.encode(COLOURS)
        expected = F.normalize(model.cosines.words[ids])
        for layer in (model.embedding, model.output):
            rows = F.normalize(layer.weight[ids, : min(model.cosines.words.any(1).sum(), 8)])
            torch.testing.assert_close(rows @ rows.T, expected @ expected.T, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("recipe", "distinct", "given", "expected"),
    [
        ("best", 4000, [], {"text.skeleton_threshold": 1, "text.attribute_threshold": 1}),
        ("large", 4000, ["text.skeleton_threshold"], {"text.attribute_threshold": 1}),
        ("best", 5000, [], {}),
        ("fast", 4000, [], {}),
    ],
)
def test_in_a_small_vocabulary_every_word_can_have_a_cosine(recipe, distinct, given, expected):
    counts = {"skeleton": {f"word{n}": 1 for n in range(distinct)}, "attributes": {"the": 9999}}
    changes, _ = choose_for_data(load_config(recipe), 300, counts, given)
    assert {name: x for name, x in changes.items() if "threshold" in name} == expected


def test_a_resumed_run_equals_an_unbroken_one_and_its_model_needs_no_tower(tmp_path, siglip):
    config = config_of(siglip, **{"resources.checkpoint_seconds": 0})
    unbroken, broken = (prepared(tmp_path, config, name=name) for name in "ab")
    shutil.rmtree(siglip)
    cache = Location.of(tmp_path / "cache")
    assert words.prepare_words(config, broken.data, cache, InProcess()) == broken.word_vectors
    run(unbroken)
    with pytest.raises(Killed):
        run(broken, kill_after=2)
    run(broken)
    features, trained = unbroken.data.blocks("val")[0].read().features, unbroken.best_model()
    expected = trained.generate_best(features, DecodeConfig())
    saved = exported(broken, tmp_path / "model")
    shutil.rmtree(tmp_path / "cache")
    loaded = saved.load_model()
    assert loaded.decoder.attributes.cosines.words.any()
    torch.testing.assert_close(loaded.state_dict(), trained.state_dict(), rtol=0, atol=0)
    found = loaded.generate_best(features, DecodeConfig())
    assert [x.score for x in found] == [x.score for x in expected]


def test_other_data_embeds_only_new_words_and_only_the_commonest(tmp_path, siglip, monkeypatch):
    asked, embed = [], words._embed
    monkeypatch.setattr(words, "_embed", lambda some, *x: asked.append(some) or embed(some, *x))
    first = prepared(tmp_path, config_of(siglip), ("red", "green"))
    monkeypatch.setattr(words, "MOST_WORD_VECTORS", 4)
    second = prepared(tmp_path, config_of(siglip))
    assert asked == [["a", "green", "red", "wall"], ["blue"]]
    before, after = (WordVectors.load(plan.word_vectors) for plan in (first, second))
    assert after.words == ["a", "wall", "blue", "green"]
    assert torch.equal(after.vectors[3], before.vectors[1])


@pytest.mark.parametrize("had_cosines", [False, True])
def test_a_model_to_start_from_keeps_its_cosines_and_new_words_get_theirs(
    tmp_path, siglip, had_cosines
):
    config = config_of(siglip, **{"model.word_cosines": had_cosines})
    run(first := prepared(tmp_path, config, ("red", "green")))
    start, config = exported(first, tmp_path / "model"), config_of(siglip)
    assert ("model.word_cosines" in start.settings_to_match(config.model)) == had_cosines
    new = prepared(tmp_path, config, name="again", start=start).model_before(0).decoder
    tokens = new.vocabularies["attributes"]
    assert new.attributes.cosines.words[tokens.encode(COLOURS)].any(1).all()
    if had_cosines:
        old = first.best_model().decoder
        red = old.attributes.cosines.words[old.vocabularies["attributes"].ids_of("red")]
        assert torch.equal(new.attributes.cosines.words[tokens.ids_of("red")], red)
        assert torch.equal(new.skeleton.cosines.mean_image, old.skeleton.cosines.mean_image)


@pytest.mark.parametrize("lack", ["another network", "embedding", "tokenizer"])
def test_best_trains_with_an_encoder_that_has_no_text_tower(tmp_path, siglip, lack, capsys):
    resnet = {"encoder.name": "timm/test_resnet", "encoder.pretrained": False, "encoder.size": 32}
    changes = {"another network": resnet, "embedding": {"encoder.pooled": False}}.get(lack, {})
    if lack == "tokenizer":
        for file in siglip.glob("tokenizer*"):
            file.unlink()
    plan = prepared(tmp_path, config_of(siglip, **changes))
    assert "model.word_cosines has no effect" in capsys.readouterr().err
    run(plan)
    features = plan.data.blocks("val")[0].read().features
    found = plan.best_model().generate_best(features, DecodeConfig())
    assert np.isfinite([caption.score for caption in found]).all()


def test_images_that_are_all_alike_give_finite_cosines(tmp_path, siglip):
    decoder = prepared(tmp_path, config_of(siglip), ("red",)).model_before(0).decoder
    assert decoder.skeleton.cosines(torch.randn(5, 8)).isfinite().all()
