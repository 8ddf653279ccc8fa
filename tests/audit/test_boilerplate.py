import pytest

from raycap.text.boilerplate import boilerplate_reasons

JUNK = {
    "a file name": "IMG_0042.JPG|dog on beach.png|DSC01234|P1010203|IMG-20200101-WA0003|"
    "Screenshot 2024-01-01 at 10.00|1000268201_693b08cb0e|roll_7",
    "a camera's or program's default": "OLYMPUS DIGITAL CAMERA   |SONY DSC|Created with GIMP|"
    "A picture containing text\n\nDescription automatically generated",
    "a placeholder": "Untitled|image 3|No caption.|N/A|[alt text]|Add a caption|Lorem ipsum dolor",
    "a web address": "https://example.com/a|see www.example.de|example.com",
    "stock-site text": "Happy couple - Stock Photo|© 2020 A. Smith|All rights reserved",
}
CAPTIONS = [
    "A photo of a dog.",
    "A man holds a Sony digital camera",
    "A race car with the number 2048",
    "Three people under an example.com sign .",
    "An untitled painting on a wall",
    "A pot of chicken stock",
    "cat",
    "一只狗在草地上跑",
]


@pytest.mark.parametrize("reason", JUNK)
def test_junk_gets_its_reason(reason):
    for text in JUNK[reason].split("|"):
        assert boilerplate_reasons(text, "scans/roll_7.tif") == [reason], text


def test_descriptions_get_none_even_if_the_file_is_named_after_them():
    assert [text for text in CAPTIONS if boilerplate_reasons(text, f"{text}.jpg")] == []
