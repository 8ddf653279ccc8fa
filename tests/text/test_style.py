import random
from dataclasses import asdict

import pytest

from raycap.text.decompose import Decomposition, ParsedCaption
from raycap.text.style import DecisionList, Example, Style, align, count_forms, unsigned
from raycap.text.tokens import normalise, split_sentences
from tests.text.samples import AWKWARD, random_texts

PUBLISHED = [
    "Zürich at -10°C.",
    "McAvoy's iPad",
    "Eve\u2019s phone isn\u2019t here!",
    "Ein Hund läuft über die Straße, während es regnet.",
    "一只狗在草地上跑\uff0c很开心。",
    "東京タワーの前に2人の子供がいる。",
    'A sign says "STOP" (in red), 50% off: $4.99.',
    "¿Dónde está el niño?",
    "Un chien : « où est-il ? »",
    "A dog runs , and a cat sits .",
    "ΟΔΟΣ στην Αθήνα",
    "İstanbul'da bir köpek",
    "\u0645\u06cc\u200c\u0631\u0648\u062f",
    "sunset, beach, palm trees",
    "Good dog 🐶",
]


def parsed(text):
    return ParsedCaption(Decomposition.flat(normalise(text)), written=text)


def learn(texts, sample=None, parse=parsed):
    forms = count_forms(align(text, normalise(text)) for text in texts)
    return Style.learn(list(map(parse, sample or texts)), forms)


def rewritten(style, text):
    return style.write(Decomposition.flat(align(text, normalise(text)).words))


@pytest.mark.parametrize("text", PUBLISHED)
def test_a_dataset_of_one_caption_gets_it_back(text):
    assert rewritten(learn([text]), text) == text


def test_a_dataset_of_mixed_habits_gets_each_of_its_captions_back():
    style = learn(PUBLISHED * 2)
    assert [rewritten(style, text) for text in PUBLISHED] == PUBLISHED


def test_habits_carry_over_to_new_sentences():
    style = learn(["A dog sees Anna's iPad.", "The cat is in Zürich.", "A cat naps at 20°C."])
    for text in ("Anna sees the dog's cat.", "iPad in Zürich at -5°C.", "Cat naps."):
        assert rewritten(style, text) == text


def test_a_few_careless_writers_are_outvoted():
    careful = [f"Ein Hund läuft {place}." for place in ("im Schnee", "im Park", "am Strand")]
    style = learn([*careful, "ein hund läuft im schnee", "Eine Katze im Schnee."])
    assert rewritten(style, "ein hund läuft im schnee") == careful[0]


def test_a_name_outside_the_sample_keeps_its_capitals():
    style = learn(["A dog.", "A portrait of McAvoy in Zürich."], sample=["A dog."])
    assert rewritten(style, "mcavoy in zürich") == "McAvoy in Zürich."


def test_a_mark_without_its_partner_is_left_out():
    style = learn(['A sign says "stop" here.', "A dog (a pug) sits."] * 2)
    assert rewritten(style, "a sign says stop") == "A sign says stop."
    assert rewritten(style, "a dog a pug") == "A dog a pug."


def test_a_paragraph_has_a_capital_and_a_stop_for_each_sentence():
    def paragraph(text):
        sentences = (Decomposition.flat(normalise(x)) for x in split_sentences(text))
        return ParsedCaption(Decomposition.paragraph(sentences), written=text)

    style = learn(["A dog runs. It is red.", "A cat sits. The sun is up."], parse=paragraph)
    assert style.write(paragraph("it is up. a cat runs. dog").parts) == "It is up. A cat runs. Dog."


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("at -10", ["at", "-10"]),
        ("(\u20133 or .5)", ["-3", "or", ".5"]),
        ("10 - 20", ["10", "20"]),
        ("end.5 cats", ["end", "5", "cats"]),
    ],
)
def test_only_a_sign_stays_with_its_number(text, words):
    assert align(text, normalise(text)).words == words


def test_any_text_is_found_whole_and_any_words_survive_writing():
    texts, rng = AWKWARD + PUBLISHED + random_texts(300), random.Random(0)
    # A capital and this accent compose only in lower case. Such a caption teaches nothing.
    texts = [text for text in texts if normalise(text) and "\u030c" not in text]
    aligned = [align(text, normalise(text)) for text in texts]
    assert all(aligned)
    style, words = learn(texts), [word for found in aligned for word in found.words]
    for found in aligned:
        for some in (found.words, rng.choices(words, k=5)):
            assert normalise(style.write(Decomposition.flat(some))) == list(map(unsigned, some))


def test_a_style_is_stored_as_json_and_checked():
    style = learn(PUBLISHED)
    assert Style.from_json(asdict(style)) == style
    with pytest.raises(ValueError, match="gap_rules"):
        Style.from_json(asdict(style) | {"gap_rules": {"levels": [{"a": 1}]}})


def test_a_decision_list_keeps_only_rules_with_enough_support():
    rows = [("n", "dog", "x")] * 4 + [("n", "cat", "y")] * 2 + [("n", "eel", "z")]
    rules = DecisionList.learn([Example(row[:2], row[2], "", 2) for row in rows])
    assert rules.levels == [{"n": "x"}, {"cat": "y"}]
    assert [rules(("n", word), "") for word in ("cat", "eel")] == ["y", "x"]
