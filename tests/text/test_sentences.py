import pytest

from raycap.text.decompose import Decomposition
from raycap.text.tokens import normalise, split_sentences, whole_sentences
from tests.text.samples import AWKWARD, random_texts


@pytest.mark.parametrize(
    "sentences",
    [
        ["A dog runs.", "a cat sits!", "Is it red?", "It has no final stop"],
        ["Mr. Smith and Dr. Lee of the U.S. army stand on Mt. Fuji.", "It is 3.5 m tall."],
        ["J. K. Rowling holds fruit, e.g. apples, in approx. five bags.", "Bus no. 7 waits."],
        ["He lives on Main St.", "The sign shows a letter B.", "It is blue."],
        ['A sign says "Stop."', "The road... is wet"],
    ],
)
def test_sentences_survive_abbreviations_and_missing_stops(sentences):
    found = split_sentences(" ".join(sentences))
    assert list(map(normalise, found)) == list(map(normalise, sentences))


def test_line_breaks_missing_spaces_and_wordless_sentences():
    text = "A dog runs\nThe cat is on a\nmat.A bird sings. (????). mike sits"
    expected = ["a dog runs", "the cat is on a mat", "a bird sings", "mike sits"]
    assert [" ".join(normalise(part)) for part in split_sentences(text)] == expected


def test_no_word_is_lost():
    for text in AWKWARD + random_texts(500):
        sentences = list(map(normalise, split_sentences(text)))
        letters = "".join(word for words in sentences for word in words)
        assert all(sentences)
        assert letters.replace(".", "") == "".join(normalise(text)).replace(".", "")


def test_a_paragraph_is_read_with_full_stops_and_scored_without():
    sentences = [
        Decomposition(["dog", "runs"], [["a"], []]),
        Decomposition(["cat"], [["a", "red"]]),
    ]
    paragraph = Decomposition.paragraph(sentences)
    assert paragraph.text() == "a dog runs. a red cat."
    assert paragraph.words() == normalise(paragraph.text())
    assert paragraph.sentences() == sentences


@pytest.mark.parametrize(
    ("text", "first"),
    [
        (" A dog runs. It is brown.", "A dog runs."),
        ("A dog runs . It is brown .", "A dog runs ."),
        ("Mr. J. Doe is 1.8 m tall! He waves.", "Mr. J. Doe is 1.8 m tall!"),
        ('A sign says "Stop. Go home." It is red.', 'A sign says "Stop. Go home."'),
        ('A 27" screen. "Hello", it says.', 'A 27" screen.'),
        ('A dog. "Sit", says a man.', "A dog."),
        ("1. A dog.\n2. A cat.", "1. A dog."),
        ("犬が走る。猫が見る。", "犬が走る。"),
        ("a dog on grass", "a dog on grass"),
    ],
)
def test_the_first_sentence(text, first):
    assert whole_sentences(text, 1, was_cut=False) == first


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("A dog runs. It is brown. In the backgr", "A dog runs. It is brown."),
        ("A brown dog runs on grass, while a m", "A brown dog runs on grass."),
        ("A dog runs on the gr", "A dog runs."),
        ('A sign says "Keep off gr', 'A sign says "Keep off".'),
    ],
)
def test_a_text_that_was_cut_ends_at_a_sentences_end(text, kept):
    assert whole_sentences(text, 6, was_cut=True) == kept
    assert whole_sentences(text, 6, was_cut=False) == text
