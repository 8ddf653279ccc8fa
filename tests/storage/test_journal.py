from raycap.storage import Location
from raycap.storage.journal import Journal


def opened(file):
    (journal := Journal(Location.of(file))).refresh()
    return journal


def test_steps_are_small_and_others_see_them_before_and_after_they_are_joined(tmp_path):
    writer, reader = opened(tmp_path / "log"), opened(tmp_path / "log")
    for line in (b"a\n", b"b\n"):
        writer.append(line)
    assert {file.stat().st_size for file in tmp_path.iterdir()} == {2}
    assert reader.refresh() == 0 and reader.content == b"a\nb\n"
    writer.append(b"c\n")
    assert reader.refresh() == 4
    writer.compact()
    reader.refresh()
    assert reader.content == b"a\nb\nc\n" and [x.name for x in tmp_path.iterdir()] == ["log"]


def test_a_step_that_outlives_the_joining_is_not_repeated(tmp_path):
    (journal := opened(tmp_path / "log")).append(b"a\n")
    journal.compact()
    (tmp_path / "log.0").write_bytes(b"a\n")
    assert opened(tmp_path / "log").content == b"a\n"
