from itertools import product

import pytest

from raycap.errors import RaycapError
from raycap.text.distill import distill
from raycap.text.parsers import load_parser, parser_identity
from tests.text.samples import show

# The teacher swallows the verb, so a chunker that gets it right has learnt from repaired labels.
TREES = [
    f"(ROOT (NP (DT a) (JJ {size}) (NN {animal}) (NN {verb})))"
    for size, animal, verb in product(
        ["big", "small", "wet", "shy"], ["fox", "goat", "hen", "mule", "owl"], ["eating", "hiding"]
    )
]


def write(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines))
    return path


def test_learns_repaired_labels_and_holds_out_whole_images(tmp_path):
    (tmp_path / "trees").mkdir()
    rows = [f"{n % 10}.jpg#{n}\t{tree}" for n, tree in enumerate(TREES)]
    write(tmp_path / "trees" / "a.tsv", rows[:15])
    write(tmp_path / "trees" / "b.tsv", ["", *rows[15:]])
    assert distill(tmp_path / "trees", tmp_path / "out") == {
        "train_captions": 36,
        "held_out_captions": 4,
        "held_out_images": 1,
        "exact_decomposition": 1.0,
        "chunk_f1": 1.0,
    }
    [parse] = load_parser("chunker", str(tmp_path / "out")).parse(["A big yak resting."])
    assert show(parse) == "[a big yak] resting"
    assert parser_identity("chunker", str(tmp_path / "out")) != parser_identity("chunker", None)


def test_agreement_is_measured_on_unseen_images(tmp_path):
    rows = ["1\t(NP (NN x) (NN y))", "2\t(S (NP (NN x)) (NP (NN y)))"] * 10
    report = distill(write(tmp_path / "trees", rows), tmp_path / "out")
    assert (report["exact_decomposition"], report["chunk_f1"]) == (0, 0)


def test_bare_trees_give_the_same_file_every_time(tmp_path):
    for name in ("first", "second"):
        distill(write(tmp_path / "trees", TREES), tmp_path / name)
    assert (tmp_path / "first").read_bytes() == (tmp_path / "second").read_bytes()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"a dog runs", "add --parser"),
        (b"(NP (NN dog)", "closing bracket is missing"),
        (b"(NP (NN dog)))", "text follows"),
        (b"(NP big dog)", "'big' has no tag"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, cause):
    (tmp_path / "trees").write_bytes(TREES[0].encode() + b"\n" + line)
    with pytest.raises(RaycapError, match=f"trees, line 2: .*{cause}"):
        distill(tmp_path / "trees", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("lines", "source", "out", "parser", "cause"),
    [
        (TREES, "absent", "out", None, "does not exist"),
        (TREES, "in", "absent/out", None, "a folder that exists"),
        (TREES, "in", "in", None, "one of the input files"),
        (TREES, "in", "out", "chunker", "line 1: this is a tree"),
        (TREES[:1], "in", "out", None, "too few"),
        (["(VP (VB go))", "(VP (VB stop))"], "in", "out", None, "no noun phrases"),
    ],
)
def test_other_mistakes(tmp_path, lines, source, out, parser, cause):
    write(tmp_path / "in", lines)
    with pytest.raises(RaycapError, match=cause):
        distill(tmp_path / source, tmp_path / out, parser)
