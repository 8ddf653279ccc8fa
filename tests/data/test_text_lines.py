"""A text file's lines are a caption each, or one text, in a folder and in a tar."""

import pytest

from raycap.errors import RaycapError
from tests.data.test_members import IMAGE, first

pytestmark = pytest.mark.parametrize("packed", [True, False])


def captions(folder, text, packed, **settings):
    return first(folder, {"jpg": IMAGE, "txt": text}, packed, **settings)[1]


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("A dog runs. It is wet.\nThe sea is grey. Waves break.\nThe sand is dark.", 1),
        ("A dog runs.\n\nIts fur is wet.\n\nThe sea is grey.", 1),
        ("A dog runs.\nIn the background, waves break.\nOverall, the mood is calm.", 1),
        ("USER: Describe it.\nASSISTANT: A dog runs.", 1),
        ("A brown dog with a red collar runs along the wet sand of a beach\na dog runs.", 2),
        ("A brown dog with a red collar runs along the wet, dark sand of\na beach.", 1),
        ("A dog runs.\nThe dog is wet.\nThe brown dog plays.", 3),
        ("A dog runs.\nDogs play. One is wet.\nThey are running.\nA pup.\nThe dog runs.", 5),
        ("The image shows a dog. It runs.\nThe image shows a pup. It is wet.", 2),
    ],
)
def test_what_a_person_is_sure_of_is_read(tmp_path, text, count, packed):
    assert len(captions(tmp_path, text, packed)) == count


@pytest.mark.parametrize(
    "text",
    ["A dog runs.\n\nThe sea is grey.", "Ein Hund rennt. Er ist nass.\nEs regnet. Wellen brechen."],
)
def test_what_could_be_either_stops_with_the_flag(tmp_path, text, packed):
    with pytest.raises(RaycapError, match=r"data\.text_lines=paragraphs"):
        captions(tmp_path, text, packed)
    assert len(captions(tmp_path, text, packed, text_lines="captions")) == 2
    assert captions(tmp_path, text, packed, text_lines="paragraphs") == [" ".join(text.split())]
