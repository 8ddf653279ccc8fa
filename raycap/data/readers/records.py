"""Read one caption file into a CaptionTable: a published layout, or any table's rows."""

import itertools
import re
from collections import Counter
from typing import Any

from raycap.config import DataConfig
from raycap.data import chats, nested
from raycap.data.cleaning import Cleaner
from raycap.data.readers import lines, published
from raycap.data.readers.cells import Cells
from raycap.data.readers.columns import PARAGRAPH_COLUMNS, choose_columns
from raycap.data.readers.formats import parse_file
from raycap.data.readers.json_tables import Document
from raycap.data.readers.parquet import PARQUET_TABLE, EmbeddedImage, with_embedded_images
from raycap.data.readers.review import Review
from raycap.data.readers.rows import Row, Rows, TableOptions
from raycap.data.readers.split_column import find_split_column
from raycap.data.readers.table import CaptionTable
from raycap.data.readers.values import column_key, unwrap
from raycap.data.review import LOST_LETTERS, ReviewRow, cell_of
from raycap.data.samples import (
    DRAFT,
    Ambiguous,
    BadSample,
    Entry,
    ImageFile,
    caption_list,
    parse_split,
    tag_list,
)
from raycap.progress import counted
from raycap.storage import Location

# SketchyScene restarts its numbering in each split's folder.
_SKETCHY_SCENE = re.compile(r"(?:(?:.*/)?(\w+)/DRAWING_GT/)?L0_sample\d+\.png")
_FOLLOW_UPS = "answers to further questions in a chat"
_REJECTED, _HELD_OUT = "rejected in review", "a model wrote them for validation or test images"
_MARKS = ("approved", "rejected")
_OF_REVIEW = (*_MARKS, "caption", "existing", "draft")


def read_file(file: Location, config: DataConfig, quick: bool = False) -> CaptionTable:
    """With `quick`, read only the beginning of a long file, unless it is one JSON document."""
    table = CaptionTable(file, "", cleaner=Cleaner.of(config))
    rows = parse_file(file, TableOptions.of(config), quick)
    if isinstance(rows, Document):
        if published.read_document(rows, table):
            return table
        rows = rows.rows()
    table.format, table.match, table.is_partial = rows.format, rows.match, rows.is_partial
    if rows.format in (lines.TOKEN_FILE, lines.IDS_AND_TEXTS):
        published.read_flickr(rows, table)
        return table
    reader = _RowReader(with_embedded_images(rows) if rows.format == PARQUET_TABLE else rows, table)
    is_whole = not rows.is_partial
    for where, row in table.counted(reader.rows):
        with table.row(where):
            if isinstance(row, BadSample):
                is_whole = False
                raise row
            reader.add(row, where)
    # A row that cannot be read could be that of any image.
    if reader.review and is_whole:
        for deleted in itertools.filterfalse(reader.review.is_moved, reader.review.deleted()):
            table.add_rejection(deleted)
    if reader.unstamped:
        table.warnings.append(
            f"{file.name} has {counted(reader.unstamped, 'row')} with a confidence and no stamp. "
            "Such rows count as a person's, except in data.drafts, although a model may have "
            "written them."
        )
    return table


def restore_image_names(table: CaptionTable) -> None:
    """Give each embedded image the name that the table has for it, where that is unique."""
    records = list(table.records.values())
    names = Counter(r.image.name for r in records if isinstance(r.image, EmbeddedImage))
    if not names:
        return
    table.records = {}
    for record in records:
        unique = isinstance(record.image, EmbeddedImage) and names[record.image.name] == 1
        table.put(record, str(record.image) if unique else record.entry.file_name)


class _RowReader:
    def __init__(self, rows: Rows, table: CaptionTable) -> None:
        self.rows, self.table, self.cells = rows, table, Cells()
        self.columns = choose_columns(rows)
        chosen = itertools.chain(self.columns.image, *self.columns.captions)
        self.split = find_split_column(rows, set(map(column_key, chosen)), table.warnings)
        table.match, table.row_numbers = self.columns.match, self.columns.row_numbers
        is_caption = column_key(self.columns.captions[0][0]) == "caption"
        self.review = Review.of(rows) if is_caption else None
        table.is_review = self.review is not None
        self.unstamped = 0  # Rows that only their confidence shows to be a model's.

    def add(self, row: Row, where: str) -> None:
        """Add a row, unless it is flagged. Columns that raycap does not know become `fields`."""
        cells, columns, cleaner = self.cells, self.columns, self.table.cleaner
        reviewed = self.review.row(row, where) if self.review else None
        # In a review table, an unticked `approved` leaves a draft, and rules nothing out.
        marks = {x: row[x] for x in row if column_key(x) not in _MARKS} if reviewed else row
        if cleaner.is_flagged(marks):
            return
        cells.start(row)
        typed, image = cells.image(columns.image)
        if reviewed and (reviewed.stamp or reviewed.existing or reviewed.rejected):
            self._add_reviewed(reviewed, image)
            return
        if reviewed and not reviewed.approved and cell_of(row, "confidence") is not None:
            self.unstamped += 1
        left_out = cleaner.counts.total()
        found = [one for names in columns.captions for one in cells.take(names, cleaner.is_flagged)]
        captions = [text for one in found for text in self._texts(nested.parsed(one))]
        longer = cells.take(PARAGRAPH_COLUMNS)
        paragraphs = caption_list(longer[0]) if longer else []
        if not (captions or paragraphs) and cleaner.counts.total() > left_out:
            return
        if not (found or paragraphs):
            raise cells.missing((*columns.captions[0], *PARAGRAPH_COLUMNS))
        for name in columns.prompts:
            for prompt in nested.select(row, nested.steps_of(name))[:1]:
                self._refuse_question(prompt if chats.is_chat(prompt) else _asking(prompt))
        name, split = _resolve_sketchy_scene(str(typed), self.split.take(cells))
        image_id = cells.first("image_id") if cells.has("image_id") else None
        if not isinstance(image_id, int | str):
            image_id = typed if isinstance(typed, int) else name
        tags = tag_list(cells.first("tags")) if cells.has("tags") else []
        entry = Entry(image_id, name, captions, split, cells.rest, paragraphs, tags)
        if entry.fields and self.rows.format == PARQUET_TABLE:
            entry.fields = _scalars(entry.fields)
        self.table.add(entry, where, image, (reviewed,) if reviewed else ())

    def _add_reviewed(self, row: ReviewRow, image: ImageFile | None) -> None:
        if row.has_lost_letters:
            raise BadSample(LOST_LETTERS)
        split = self.split.take(self.cells)
        is_draft = not row.persons_text
        if is_draft and (row.rejected or split in ("val", "test")):
            self.table.cleaner.counts[_REJECTED if row.rejected else _HELD_OUT] += 1
            self.table.add_rejection(row)
            return
        fields = {x: cell for x, cell in self.cells.rest.items() if column_key(x) not in _OF_REVIEW}
        text = row.persons_text or row.caption
        entry = Entry(row.image, row.image, [text], DRAFT if is_draft else split, fields)
        if self.rows.format == PARQUET_TABLE:
            entry.fields = _scalars(fields)
        self.table.add(entry, row.where, image, (row,))

    def _texts(self, cell: Any) -> list[str]:
        if isinstance(cell, str):
            return caption_list(cell)
        if chats.is_chat(cell):
            self._refuse_question(cell)
            cell, others = chats.answers(cell)
            if not cell:
                raise BadSample("its chat has no answer")
            self.table.cleaner.counts[_FOLLOW_UPS] += others
        items = cell if isinstance(cell, list) else [cell]
        kept = [item for item in items if not self.table.cleaner.is_flagged(item)]
        texts = [chats.text_of(item) if chats.role_of(item) else unwrap(item) for item in kept]
        return caption_list(texts if isinstance(cell, list) or not texts else texts[0])

    def _refuse_question(self, chat: list[chats.Message]) -> None:
        options = self.rows.options
        if (
            options.is_strict
            and not options.caption_columns
            and (question := chats.other_question(chat))
        ):
            raise Ambiguous(
                f"it answers the question {question[:60]!r}, so it may be no caption. Read such "
                f"answers with --caption-column {self.columns.captions[0][0]}, or leave them out "
                "with --set data.max_rejected=SHARE"
            )


def _asking(prompt: object) -> list[chats.Message]:
    return [{"role": "user", "content": prompt}]


def _scalars(fields: Row) -> Row:
    """Embeddings, masks and the like would swell the table and the shards."""
    return {
        name: value if isinstance(value, str | int | float) else str(value)
        for name, value in fields.items()
        if not isinstance(value, bytes | list | dict | None)
    }


def _resolve_sketchy_scene(name: str, split: str | None) -> tuple[str, str | None]:
    """For SketchyScene's names, infer the split from the folder, or the folder from the split."""
    found = "L0_" in name and _SKETCHY_SCENE.fullmatch(name.strip().replace("\\", "/"))
    if found and found[1]:
        return name, split or parse_split(found[1])
    if found and split:
        return f"{split}/DRAWING_GT/{found[0]}", split
    return name, split
