"""A row of a review table: a caption, who wrote it, and what a person has decided about it.

`raycap caption --out`, the review page and `raycap audit` write such tables. A spreadsheet may have
saved them since, so columns are known in any case, and marks in its languages.
"""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self

from raycap.data.authors import Stamp, keywords_digest, text_digest
from raycap.errors import RaycapError

HOW_TO_APPROVE = (
    "A model's caption becomes yours when you correct it or approve it: on the page of `raycap "
    "serve`, or with yes in the column `approved` of a table from `raycap caption --out`."
)
LOST_LETTERS = (
    "its caption has lost letters, as the table was not saved as UTF-8. Correct it, or leave it "
    "unapproved and repeat `raycap caption --out`"
)
_YES = re.compile(
    r"1([.,]0+)?|x+|y|yes|ok(ay)?|true|approved?|reject(ed)?|[✓✔☑✅√+]\ufe0f?|j|ja|wahr|oui|vrai|s[ií]|sì|sim"
    r"|verdader?o|verdadeiro|vero|waar|sant|sand|sann|tosi|tak|prawda|pravda|igaz|doğru|да|истина"
)
_NO = re.compile(
    r"|0([.,]0+)?|-|n|no|none|nan|false|☐|nein|falsch|non|faux|falso|não|nee|onwaar|falskt?|usann"
    r"|epätosi|nie|fałsz|nepravda|hamis|yanliş|нет|ложь"
)


def is_review(names: Iterable[str]) -> bool:
    """Whether these columns are those of a table that raycap wrote."""
    keys = {name.strip().lower() for name in names}
    # Other tables have a `stamp` or a `draft` too.
    is_marked = keys & {"stamp", "draft", "existing"} and keys & {"approved", "rejected"}
    is_rated = "calibrated" in keys or {"stamp", "confidence"} <= keys
    is_unmarked = keys == {"image", "caption", "confidence"}  # As the page first saved them.
    return {"image", "caption"} <= keys and bool(is_marked or is_rated or is_unmarked)


@dataclass(frozen=True)
class ReviewRow:
    image: str
    caption: str
    stamp: Stamp | None = None  # Of the model's caption that the row began with.
    existing: str = ""  # A person's words for this image, as the reviewer saw them.
    draft: str = ""
    approved: bool = False
    rejected: bool = False
    keywords: list[str] = field(default_factory=list)
    cells: dict[str, Any] = field(default_factory=dict)
    where: str = ""

    @classmethod
    def of(cls, row: dict[str, Any], where: str) -> Self:
        cells = {name.strip().lower(): cell for name, cell in row.items() if cell is not None}
        image, caption, existing, draft = (
            str(cells.get(name, "")).strip() for name in ("image", "caption", "existing", "draft")
        )
        stamp = Stamp.parse(cells.get("stamp")) or (Stamp.of(draft) if draft else None)
        approved, rejected = (_is_set(cells, name, where) for name in ("approved", "rejected"))
        rejected |= not caption and bool(stamp or existing)
        keywords = keyword_list(cells.get("keywords"))
        return cls(image, caption, stamp, existing, draft, approved, rejected, keywords, row, where)

    @property
    def is_unedited(self) -> bool:
        return bool(self.stamp and self.stamp.matches(self.caption))

    @property
    def has_lost_letters(self) -> bool:
        """Whether the caption stands, and is what a spreadsheet's code page left of the model's."""
        is_whole = self.stamp and self.stamp.texts[0] == text_digest(self.caption)
        return self.is_unedited and not (is_whole or self.rejected)

    @property
    def is_models(self) -> bool:
        return self.is_unedited and not self.approved and not self._is_existing

    @property
    def is_persons(self) -> bool:
        return bool(self.caption) and not self.is_models

    @property
    def persons_text(self) -> str:
        """The words of a person that stand for the image after this row, if there are any."""
        if self.is_persons and not self.rejected:
            return self.caption
        # What was left unapproved, or was rejected, is the model's proposal.
        return self.existing if self.stamp and self.caption and not self._is_existing else ""

    @property
    def dropped(self) -> list[str]:
        """The words of a person that this row rejects."""
        if not self.rejected or self.persons_text or self.is_models:
            return []
        return [text for text in (self.caption, self.existing) if text]

    @property
    def has_own_keywords(self) -> bool:
        """Whether a person has changed the model's keywords."""
        known = self.stamp.keywords if self.stamp else ""
        return bool(known and self.keywords) and keywords_digest(self.keywords) != known

    @property
    def _is_existing(self) -> bool:
        return bool(self.existing) and text_digest(self.existing) == text_digest(self.caption)


def keyword_list(cell: object) -> list[str]:
    words = re.split("[,;]", cell) if isinstance(cell, str) else cell
    listed = words if isinstance(words, list) else []
    return [word.strip() for word in listed if isinstance(word, str) and word.strip()]


def cell_of(row: dict[str, Any], key: str) -> Any:
    return next((cell for name, cell in row.items() if name.strip().lower() == key), None)


def confidence_of(row: dict[str, Any], where: str) -> float | None:
    """None stands for an empty cell. A spreadsheet may write 0,7 or 70%."""
    cell = cell_of(row, "confidence")
    if not (text := "" if cell is None else str(cell).strip()):
        return None
    try:
        value = float(text.rstrip("%").replace(",", ".")) / (100 if text.endswith("%") else 1)
    except ValueError:
        raise RaycapError(f"{where}: its confidence, {text!r}, is no number.") from None
    return value if math.isfinite(value) else None


def _is_set(cells: dict[str, Any], column: str, where: str) -> bool:
    mark = str(cells.get(column, "")).strip().lower()
    is_other_columns = mark.startswith(("approve", "reject")) and not column.startswith(mark)
    if is_other_columns or not (_YES.fullmatch(mark) or _NO.fullmatch(mark)):
        raise RaycapError(
            f"{where}: its '{column}' is {mark[:40]!r}. Write yes, or leave it empty."
        )
    return bool(_YES.fullmatch(mark))
