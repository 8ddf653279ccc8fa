"""Who wrote a table's rows, however it was saved, and what each command makes of them."""

import json
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raycap.config import DataConfig
from raycap.data.readers import open_source, read_drafts
from raycap.data.readers.review import read_review
from raycap.delivery.tables import write_review
from raycap.errors import RaycapError
from raycap.stages.prepare.ingest import ingest
from raycap.stages.prepare.sources import open_sources
from raycap.storage import Location
from tests.datasets import noise_bytes
from tests.delivery.photos import picture, write
from tests.delivery.reviewing import change, delete, references, replaced, rows_of, save, texts


@pytest.fixture
def table(library, caption):
    caption(library, "--out", library / "review.csv")
    return library / "review.csv"


def captions(table):
    return {row["image"]: row["caption"] for row in rows_of(table)}


SPREADSHEETS = {
    "as it is": {},
    "windows-1252": {"encoding": "cp1252", "delimiter": ";"},
    "utf-16": {"encoding": "utf-16", "delimiter": "\t"},
    "no keywords": {"without": ["keywords", "calibrated"]},
    "two columns": {"names": ["caption", "image"]},
    "two columns in windows-1252": {"names": ["image", "caption"], "encoding": "cp1252"},
}


@pytest.mark.parametrize("form", SPREADSHEETS.values(), ids=SPREADSHEETS)
def test_a_table_resumes_however_it_was_saved(library, caption, cli, form):
    caption.words = "=Zoë's café 犬 {width}"
    write(library, {"犬 é.png": picture(14), "=5.png": picture(15)})
    caption(library, "--out", table := library / "review.csv")
    change(table, "1.png", caption=" Müller's dog. ")
    delete(table, "2.png")
    save(table, rows_of(table)[::-1], **form)
    assert references(table) == {"1.png": ["Müller's dog."]}
    status, printed, said = caption(write(library, {"6.png": picture(16)}), "--out", table)
    spoilt = 3 * (form.get("encoding") == "cp1252")  # They have lost 犬, and are captioned again.
    assert status == 0 and len(printed.splitlines()) == 1 + spoilt, said
    assert references(table) == {"1.png": ["Müller's dog."]}
    assert cli("deliver", table, "--sidecar", "txt")[0] == 0
    assert texts(library).keys() == {"1.txt", "3.txt", "犬 é.txt", "=5.txt", "6.txt"}
    assert texts(library)["3.txt"] == "=Zoë's café 犬 13"


def test_a_caption_that_has_lost_letters_is_no_reference_and_is_not_delivered(
    library, caption, cli
):
    caption.words = "犬 {width}"
    caption(library, "--out", table := library / "review.csv")
    change(table, "1.png", approved="x")
    change(table, "2.png", caption="Mine.")
    save(table, rows_of(table), encoding="cp1252")
    assert references(table) == {"2.png": ["Mine."]}
    status, _, said = cli("deliver", table, "--sidecar", "txt")
    assert status == 1 and "review.csv:2: its caption has lost letters" in said
    assert texts(library) == {"2.txt": "Mine."}
    assert caption(library, "--out", table, "--sidecar", "txt")[0] == 1
    assert texts(library) == {"2.txt": "Mine.", "3.txt": "犬 13"}


@pytest.mark.parametrize(
    ("encoding", "words", "mine"),
    [
        ("mac_roman", "A café", "Zoë\u2019s piñata"),
        ("cp850", "A café", "Müller"),
        ("cp1251", "A café", "Mine"),  # It has no é.
        ("cp1254", "Köpek koşuyor", "Ağaç"),
        ("gbk", "一只狗", "猫"),
    ],
)
def test_the_stamps_tell_a_tables_code_page(library, caption, encoding, words, mine):
    caption.words = words + " {width}"
    caption(library, "--out", table := library / "review.csv")
    change(table, "1.png", caption=mine)
    save(table, rows_of(table), encoding=encoding, delimiter=";")
    assert references(table) == {"1.png": [mine]}
    assert caption(library, "--out", table, dial=2)[0] == 0
    assert list(captions(table).values()) == [mine, f"{words} 12", f"{words} 13"]


def test_a_models_sidecar_that_the_page_took_for_a_persons_stays_a_models(library, caption, cli):
    """As when the files of a folder are dropped on it, and the hidden record is not among them."""
    caption(library, "--sidecar", "txt")
    rows = [
        {"image": f"{n}.png", "caption": text, "approved": "", "existing": text, "draft": "A rug."}
        for n, text in enumerate(sorted(texts(library).values()), 1)
    ]
    save(table := library / "reviewed.csv", rows)
    change(table, "1.png", caption="Mine.")
    change(table, "2.png", caption="")
    assert cli("deliver", table, "--sidecar", "txt")[0] == 0
    assert references(table) == references(library) == {"1.png": ["Mine."]}
    assert texts(library) == {"1.txt": "Mine.", "3.txt": "A dog 13 with ball 1."}


def test_saving_under_a_new_name_without_the_stamps_approves_nothing(library, table):
    change(table, "1.png", caption="Mine.")
    save(copy := library / "final.csv", rows_of(table), without=["stamp"])
    assert references(copy) == {"1.png": ["Mine."]}


@pytest.mark.parametrize("more", [{}, {"calibrated": "true", "keywords": "cat"}])
def test_a_table_without_stamps_is_a_persons_and_resumes(library, caption, cli, more):
    """As earlier releases' page and `caption --out` wrote them."""
    rows = [{"image": f"{n}.png", "caption": "A cat.", "confidence": 0.5} | more for n in (1, 2)]
    save(table := library / "reviewed.csv", rows)
    write(library, {f"{n}.caption": b"Ann at home" for n in (1, 2, 3)})
    assert list(references(library).values()) == [["Ann at home"]] * 3
    for file in library.glob("*.caption"):
        file.unlink()
    assert caption(library, "--out", table)[0] == 0 and caption.count == 1
    assert cli("deliver", table, "--sidecar", "txt")[0] == 0 and len(texts(library)) == 3
    assert references(library) == references(table) == {"1.png": ["A cat."], "2.png": ["A cat."]}
    assert "has 2 rows with a confidence and no stamp" in cli("inspect", table)[1]
    caption.words = "A cat."
    caption(library, "--out", table, "--overwrite")
    assert not references(table) and replaced(library) == ["A cat."] * 2


def test_rows_follow_pictures_and_settings_but_keep_what_people_did(library, table, caption):
    save(table, [row | {"note": f"on {row['image']}"} for row in rows_of(table)])
    change(table, "2.png", caption="Mine.")
    change(table, "3.png", keywords="Rex")
    caption(write(library, {"1.png": picture(20)}), "--out", table)
    assert captions(table)["1.png"] == "A dog 20 with ball 1." and caption.count == 4
    caption(library, "--out", table, dial=2)
    assert list(captions(table).values()) == [
        "A dog 20 with ball 2.",
        "Mine.",
        "A dog 13 with ball 2.",
    ]
    assert [(x["note"], x["keywords"]) for x in rows_of(table)][2] == ("on 3.png", "Rex")
    caption.words = "No kite."
    caption(library, "--out", table, "--ban", "ball", dial=2)
    assert list(captions(table).values()) == ["No kite.", "Mine.", "No kite."]
    caption(library, "--out", table, "--overwrite")
    assert replaced(library) == ["Mine."] and not references(table)


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_other_formats_keep_corrections_too(library, caption, name):
    caption(library, "--out", file := library / name)
    rows = [
        row.cells | {"approved": row.image == "2.png"} for row in read_review(Location.of(file))
    ]
    rows[0]["caption"] = "Mine."
    if name == "a.jsonl":
        file.write_text("\n".join(map(json.dumps, rows)))
    else:
        pq.write_table(pa.Table.from_pylist(rows), file)
    caption(library, "--out", file, dial=2)
    assert references(file) == {"1.png": ["Mine."], "2.png": ["A dog 12 with ball 1."]}
    assert read_review(Location.of(file))[2].caption == "A dog 13 with ball 2."


def test_a_rejected_caption_stays_rejected(library, table, caption, cli):
    delete(table, "1.png")
    change(table, "2.png", rejected="ja")
    caption.words = "A dog {width} with ball 1."
    for flags, dial in [((), 1), ((), 2), (("--overwrite",), 2)]:
        caption(library, "--out", table, "--sidecar", "txt", *flags, dial=dial)
        cli("deliver", table, "--sidecar", "txt")
        assert list(captions(table)) == ["2.png", "3.png"] and list(texts(library)) == ["3.txt"]
    table.unlink()
    caption(library, "--out", table)
    assert len(captions(table)) == 3


def test_a_renamed_folder_in_the_rows_rejects_nothing(tmp_path, library, caption, cli):
    caption(library, "--out", table := tmp_path / "review.csv")
    moved = library.rename(tmp_path / "moved")
    table.write_bytes(table.read_bytes().replace(b"library/", b"moved/"))
    assert cli("deliver", table, "--sidecar", "txt")[0] == 0 and len(texts(moved)) == 3


def test_the_tables_correction_goes_to_the_sidecar(library, table, caption):
    change(table, "1.png", caption="Mine.")
    assert caption(library, "--out", table, "--sidecar", "txt")[0] == 0
    assert references(library) == {"1.png": ["Mine."]} and len(texts(library)) == caption.count == 3


def test_a_linked_private_table_stays_so(library, table, caption):
    real = table.rename(library.parent / "real.csv")
    real.chmod(0o600)
    owner = (
        (1234, 5678)
        if os.getuid() == 0
        else (os.getuid(), max(os.getgroups(), default=os.getgid()))
    )
    os.chown(real, *owner)
    table.symlink_to(real)
    caption(library, "--out", table, dial=2)
    assert (
        table.is_symlink()
        and real.stat().st_mode & 0o777 == 0o600
        and b"ball 2" in real.read_bytes()
    )
    assert (real.stat().st_uid, real.stat().st_gid) == owner


def test_overwrite_sets_a_foreign_table_aside(library, caption):
    write(library, {"mine.csv": (mine := b"image,caption\n1.png,Mine\n")})
    assert "kept as" in caption(library, "--out", library / "mine.csv", "--overwrite")[2]
    assert (library / "mine.csv.replaced-1").read_bytes() == mine


def test_edited_coco_results_are_kept_and_others_are_no_references(library, caption):
    caption(library, "--out", results := library / "out.json")
    results.write_text(results.read_text().replace("A dog 11", "My cat"))
    assert references(results) == {"1.png": ["My cat with ball 1."]}
    caption(library, "--out", results)
    assert replaced(library) == ["My cat with ball 1."]


def test_a_caption_that_looks_like_a_list_is_delivered_whole(library, table, cli):
    change(table, "1.png", caption='["a","b"]')
    cli("deliver", table, "--sidecar", "txt")
    assert texts(library)["1.txt"] == '["a","b"]'


@pytest.mark.parametrize(
    ("mark", "count"), [("x", 1), ("WAHR", 1), (" Yes", 1), ("1", 1), ("FALSE", 0)]
)
def test_marks_of_approval(table, mark, count):
    change(table, "1.png", approved=mark)
    assert (
        len(references(table)) == count and len(open_source(str(table), DataConfig()).records) == 3
    )


def test_an_unclear_mark_stops(table):
    change(table, "2.png", approved="maybe")
    with pytest.raises(RaycapError, match=r"review\.csv:3: its 'approved' is 'maybe'"):
        read_review(Location.of(table))


def test_the_pages_table_needs_no_record_and_never_stands_for_its_folder(library, cli):
    rows = [
        {"image": Location.of(library / f"{n}.png"), "caption": text, "draft": "A dog."}
        | {"existing": "Bo at sea" * (n == 2), "approved": False}
        for n, text in enumerate(["Mine.", "A dog.", "A dog."], 1)
    ]
    write_review(Location.of(table := library / "reviewed.csv"), rows)
    assert references(table) == {"1.png": ["Mine."], "2.png": ["Bo at sea"]}
    write(library, {f"{n}.txt": b"Ann at home" for n in (1, 2, 3)})
    assert list(references(library).values()) == [["Ann at home"]] * 3
    assert "reviewed.csv is a table for review, and is not read" in cli("inspect", library)[1]


def test_a_model_may_write_a_references_very_words(library, caption):
    write(library, {"captions.csv": b"image,caption\n1.png,A dog 11 with ball 1."})
    caption(library, "--out", library / "predicted.csv")
    assert references(library) == {"1.png": ["A dog 11 with ball 1."]}


def test_score_takes_no_models_words_for_references(library, table, cli, caption):
    caption(library, "--sidecar", "txt")
    for data in (table, library):
        status, _, said = cli("score", table, data)
        assert status == 1 and "a model wrote all its captions" in said and "approve" in said


def test_a_run_trains_on_drafts_and_validates_on_people_or_stops(tmp_path, caption, cli):
    folder = write(tmp_path / "photos", {f"{n}.png": noise_bytes(n) for n in range(24)})
    caption(folder, "--out", table := folder / "reviewed.csv")
    change(table, "0.png", caption="Mine.")
    with pytest.raises(
        RaycapError, match=r"23 images have a model's caption and 1 a .* `approved`"
    ):
        open_sources(str(table), DataConfig())
    save(table, [row | {"approved": "x" * (n < 12)} for n, row in enumerate(rows_of(table))])
    open_sources(str(table), DataConfig())
    expected = {"train": 10, "val": 1, "test": 1, "draft": 12}
    ingest(str(table), Location.of(shards := tmp_path / "shards"), DataConfig())
    for data in (table, shards):
        assert json.loads(cli("inspect", data, "--json")[1])["splits"] == expected
    listed = map(json.loads, cli("inspect", table, "--list")[1].splitlines())
    drafts = {x["key"] for x in listed if x["split"] == "draft"}
    assert drafts == {row["image"] for row in rows_of(table)[12:]}


def test_a_corrected_draft_is_kept_whatever_its_confidence(table):
    change(table, "1.png", caption="Mine.", confidence="0.01")
    change(table, "2.png", confidence="0.02")
    drafts, _ = read_drafts(DataConfig(drafts=str(table), drafts_keep=0.5), [])
    assert list(drafts.records) == ["1.png", "3.png"]
