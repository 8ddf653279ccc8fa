"""Random sequences of captioning, reviewing, delivering and being killed, against a plain model."""

import contextlib
import itertools
import os
import random
from dataclasses import dataclass, field

import pytest

from raycap.data import metadata, xmp
from raycap.storage import Location
from tests.delivery.photos import picture, write
from tests.delivery.reviewing import change, delete, references, rows_of, save


class Killed(BaseException):
    pass


@contextlib.contextmanager
def killed_after(writes):
    """From that write on, nothing reaches the disk, whatever the command does on its way out.

    Yields a list, which stays empty if the command ends before that write.
    """
    left, prevented = itertools.count(writes, -1), []

    def mortal(method):
        def call(*arguments):
            if next(left) <= 0:
                prevented.append(arguments)
                raise Killed
            return method(*arguments)

        return call

    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(Killed):
        for name in ("writing", "remove"):
            patch.setattr(Location, name, mortal(getattr(Location, name)))
        yield prevented


@dataclass
class Row:
    draft: str
    text: str
    is_persons: bool = False
    is_rejected: bool = False


@dataclass
class Photo:
    """The rules, for one image. A model's words are the same only for the same picture and dial."""

    width: int
    row: Row | None = None
    text: str = ""  # In its sidecar or copy.
    is_persons: bool = False
    came_from: str | None = None
    rejected: set = field(default_factory=set)
    rejected_in_table: set = field(default_factory=set)

    def words(self, dial):
        return f"A dog {self.width} with ball {dial}."

    def caption_table(self, words, overwrite):
        if self.row and self.row.is_persons and not overwrite:
            return
        if self.row and self.row.is_rejected:
            self.rejected_in_table.add(self.row.draft)
        if words not in self.rejected_in_table:
            self.row = Row(words, words)

    def offer(self, words, overwrite):
        if (overwrite or not self.is_persons) and words not in self.rejected:
            self.text, self.is_persons = words, False

    def deliver(self, overwrite):
        row = self.row
        if row and row.is_rejected:
            if row.draft not in self.rejected and not (self.is_persons and self.text == row.draft):
                self.rejected |= {row.draft, "" if self.is_persons else self.text}
            is_dropped = overwrite and row.is_persons and self.text == row.text
            if is_dropped if self.is_persons else self.text in self.rejected:
                self.text, self.is_persons = "", False
        elif row and row.is_persons:
            is_known = self.text == row.text or self.came_from == row.draft
            if overwrite or is_known or not self.is_persons:
                self.text, self.is_persons, self.came_from = row.text, True, row.draft
                self.rejected.discard(row.text)
        elif row:
            self.offer(row.text, overwrite)


class Library:
    def __init__(self, tmp_path, kind, seed, caption, cli):
        self.random, self.kind, self.caption, self.cli = random.Random(seed), kind, caption, cli
        self.top, self.folder, self.table = tmp_path, tmp_path / "photos", tmp_path / "review.csv"
        self.target = tmp_path / "copies" if kind == "copy" else self.folder
        self.flags = ["--copy-to", self.target] if kind == "copy" else ["--sidecar", kind]
        self.numbers = itertools.count(10)
        self.photos = {f"{n}.png": Photo(next(self.numbers)) for n in range(3)}
        write(self.folder, {name: picture(x.width) for name, x in self.photos.items()})
        self.written, self.approved = set(), set()
        self.kills = 0
        self.is_exact = True  # Until a command that was killed is not repeated.

    def file(self, name):
        return self.target / (name if self.kind == "copy" else name.replace("png", self.kind))

    def text(self, name):
        if not (file := self.file(name)).exists():
            return ""
        if self.kind == "txt":
            return file.read_text("utf-8-sig").strip()
        read = (
            metadata.read_sidecar_caption if self.kind == "xmp" else metadata.read_embedded_caption
        )
        return read(Location.of(file)).text

    def rows(self):
        rows = rows_of(self.table) if self.table.exists() else []
        return {row["image"].removeprefix("photos/"): row for row in rows}

    def command(self, run):
        """No command loses a person's words, and one that is repeated ends as an unbroken one."""
        held = [*map(self.text, self.photos), *(row["caption"] for row in self.rows().values())]
        in_files = {name: self.text(name) for name in self.photos}
        while self.random.random() < 0.4:
            with killed_after(self.random.randrange(10)) as prevented:
                run()
            self.kills += bool(prevented)
            self.check_invariants(held, in_files)
            if self.random.random() < 0.1:
                self.is_exact = False
                return
        status, _, said = run()
        assert status == 0, said
        self.check_invariants(held, in_files)

    def check_invariants(self, held, in_files):
        logs = "".join(x.read_text() for x in self.top.rglob("replaced-captions.log*"))
        for name, text in in_files.items():
            assert text not in self.written or text == self.text(name) or text in logs
        now = [*map(self.text, self.photos), *(row["caption"] for row in self.rows().values())]
        assert all(text in now or text in logs for text in self.written.intersection(held))
        for data in filter(lambda place: place.exists(), (self.target, self.table)):
            found = set(itertools.chain(*references(data, max_rejected=1).values()))
            assert found <= self.written | self.approved

    def caption_table(self):
        dial, more = self.random.randrange(3), ["--overwrite"] * (self.random.random() < 0.2)
        self.command(lambda: self.caption(self.folder, "--out", self.table, *more, dial=dial))
        for photo in self.photos.values():
            photo.caption_table(photo.words(dial), bool(more))

    def caption_files(self):
        dial, more = self.random.randrange(3), ["--overwrite"] * (self.random.random() < 0.2)
        self.command(lambda: self.caption(self.folder, *self.flags, *more, dial=dial))
        for photo in self.photos.values():
            photo.offer(photo.words(dial), bool(more))

    def caption_both(self):
        """The plain model has no rules for both outputs at once, but the invariants must hold."""
        dial, more = self.random.randrange(3), ["--overwrite"] * (self.random.random() < 0.3)
        self.is_exact = False
        self.command(
            lambda: self.caption(self.folder, "--out", self.table, *self.flags, *more, dial=dial)
        )

    def deliver(self):
        more = ["--images", self.folder] + ["--overwrite"] * (self.random.random() < 0.2)
        if self.rows():
            self.command(lambda: self.cli("deliver", self.table, *self.flags, *more))
            for photo in self.photos.values():
                photo.deliver("--overwrite" in more)

    def own_words(self):
        self.written.add(text := f"Zoë's cat number {next(self.numbers)}.")
        return text

    def review(self):
        if not (rows := self.rows()):
            return
        name = self.random.choice(sorted(rows))
        row, image = self.photos[name].row or Row("", ""), f"photos/{name}"
        action = self.random.choice(["correct", "correct", "approve", "reject", "delete"])
        if action == "correct":
            row.text, row.is_persons = self.own_words(), True
            change(self.table, image, caption=row.text)
        elif action == "approve":
            row.is_persons = True
            self.approved.add(rows[name]["caption"])
            change(self.table, image, approved="x")
        elif action == "reject":
            row.is_rejected = True
            change(self.table, image, rejected="WAHR")
        else:
            row.is_rejected, row.is_persons = True, False
            delete(self.table, image)
        if (rows := rows_of(self.table)) and self.random.random() < 0.3:
            save(self.table, rows[::-1], without=["stamp", "confidence"], delimiter=";")

    def edit_file(self):
        name = self.random.choice(sorted(self.photos))
        photo, file = self.photos[name], self.file(name)
        if self.kind != "txt" and not self.text(name):
            return
        old, new = self.text(name), self.own_words()
        photo.text, photo.is_persons, photo.came_from = new, True, None
        if self.kind == "txt":
            file.write_text(f"{new}\r\n", "utf-8-sig")
        elif self.kind == "xmp":
            file.write_text(file.read_text().replace(old, new))
        else:
            file.write_bytes(metadata.edit_image(file.read_bytes(), xmp.XmpEdit(new)))

    def swap_picture(self):
        name = self.random.choice(sorted(self.photos))
        self.photos[name].width = next(self.numbers)
        write(self.folder, {name: picture(self.photos[name].width)})

    def check_against_the_rules(self):
        assert {x: self.text(x) for x in self.photos} == {x: y.text for x, y in self.photos.items()}
        standing = {x: y.row for x, y in self.photos.items() if y.row and not y.row.is_rejected}
        rows = {name: row for name, row in self.rows().items() if not row["rejected"]}
        assert {x: y["caption"] for x, y in rows.items()} == {
            x: y.text for x, y in standing.items()
        }
        reviewed = {f"photos/{x}": [y.text] for x, y in standing.items() if y.is_persons}
        assert references(self.table, max_rejected=1) == reviewed
        if self.target.exists():
            people = {x: [y.text] for x, y in self.photos.items() if y.is_persons}
            assert references(self.target, max_rejected=1) == people


@pytest.mark.parametrize("kind", ["txt", "xmp", "copy"])
@pytest.mark.parametrize("seed", range(int(os.environ.get("FUZZ_ROUNDS", "3"))))
def test_words_are_never_lost_and_a_models_never_references(tmp_path, caption, cli, kind, seed):
    library = Library(tmp_path, kind, f"{kind} {seed}", caption, cli)
    steps = [library.caption_table, library.caption_files, library.edit_file, library.swap_picture]
    steps += [library.deliver] * 3 + [library.review] * 3
    last = [library.review, library.edit_file, library.caption_both] * 2
    for step in [library.caption_table, *library.random.choices(steps, k=26), *last]:
        step()
        if library.is_exact:
            library.check_against_the_rules()
    assert "FUZZ_ROUNDS" in os.environ or (library.kills and library.written)


@pytest.mark.parametrize("kind", ["txt", "xmp", "copy"])
def test_a_kill_at_each_write_of_an_overwrite(tmp_path, caption, cli, kind):
    for writes in range(10):
        library = Library(tmp_path / str(writes), kind, 0, caption, cli)
        caption(library.folder, *library.flags)
        library.edit_file()
        before = {name: library.text(name) for name in library.photos}
        with killed_after(writes):
            caption(library.folder, *library.flags, "--overwrite", dial=2)
        library.check_invariants(list(before.values()), before)
    assert all("ball 2" in library.text(name) for name in library.photos)
    assert sorted(x.name for x in (library.target / ".raycap").iterdir()) == [
        "authors.jsonl",
        "lock",
    ]
