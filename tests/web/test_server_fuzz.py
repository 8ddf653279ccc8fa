"""Seeded random requests, several at once: none gives a 500, and none spoils another's answer."""

import io
import os
import random
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
from PIL import Image

from raycap.web.server.schema import AllRequestSettings
from tests.models.vlm.tiny import saved
from tests.served import noise, png, serving, tiny_model

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "6"))
FIELDS = AllRequestSettings.model_json_schema()["properties"]
JUNK = ["", " ", "abc", "nan", "-inf", "1e999", "-1", "0", "0,5", "1e1", "٣", "[1]", "9" * 400]
PIECES = [
    *["a", "the", "dog", "red", "Rex", "Two", "This picture shows", "There are", "Alt:", "zorbs"],
    *["!!!", ".", "-", "'", '"', "'s", "n't", "(", "&", "_", "$5", "1,000", "3.", "U.S.", "\\1"],
    *[",", ";", "\n", "\0", "\u200b", "\u0301", "犬", "。", "😀", "İ", "ß", "½", "ﬁ", "\ufffd"],
    *["<image>", "<end>", "<unknown>", "{0}", "x" * 59, "x " * 99],
]
FORMATS = {
    "PNG": ["RGBA", "P", "1", "I;16", "LA"],
    "JPEG": ["RGB", "CMYK", "L"],
    "TIFF": ["F", "I", "LAB", "YCbCr", "PA"],
    "GIF": ["P"],
    "WEBP": ["RGBA"],
    "BMP": ["RGB"],
}


def random_value(rng, name):
    schema = FIELDS[name].get("anyOf", [FIELDS[name]])[0]
    if rng.random() < 0.05:
        return rng.choice([*JUNK, b"\xff\xed\xa0\x80"])
    if schema["type"] == "boolean":
        return rng.choice(["true", "0"])
    if schema["type"] in ("string", "array"):
        return rng.choice([" ", " ", ""]).join(rng.choices(PIECES, k=rng.randint(1, 3)))
    low, high = schema["minimum"], schema["maximum"]
    between = rng.randint(low, min(high, 60)) if schema["type"] == "integer" else rng.random()
    return str(rng.choice([low, high, between, 1e-40 if low == 0 else low]))


def random_image(rng):
    kind, file = rng.choice(list(FORMATS)), io.BytesIO()
    mode, size = rng.choice(FORMATS[kind]), rng.choice([(1, 1), (1, 900), (30, 20)])
    Image.frombytes(mode, size, rng.randbytes(4 * size[0] * size[1])).save(file, kind)
    content = bytearray(file.getvalue())
    for _ in range(rng.choice([0, 0, 1, 4])):
        content[rng.randrange(min(len(content), 200))] = rng.randrange(256)
    return bytes(content[: rng.choice([None, None, None, rng.randrange(len(content))])])


def random_request(rng, url, key):
    names = rng.sample(sorted(FIELDS), rng.randint(0, 4))
    names += rng.sample(["ban", "require", "prefix", "max_chars"], rng.randint(0, 2))
    fields = [(name, random_value(rng, name)) for name in names]
    if rng.random() < 0.5:
        return requests.Request("GET", f"{url}/caption/{key}", params=fields).prepare()
    route, files = rng.choice(["caption", "caption", "preview"]), {"image": random_image(rng)}
    request = requests.Request("POST", f"{url}/{route}", files=files, data=fields).prepare()
    if rng.random() < 0.2:
        place = rng.randrange(min(len(request.body), 200))
        request.body = request.body[:place] + rng.randbytes(1) + request.body[place + 1 :]
    return request


def send(request):
    with requests.Session() as session:
        return session.send(request, timeout=120)


@pytest.mark.filterwarnings("ignore")  # Pillow's, on damaged files.
@pytest.mark.parametrize("name", ["sentence", "paragraph", "plain", "qwen", "pix2struct"])
def test_random_requests(tmp_path, name):
    model = saved(name) if name in ("qwen", "pix2struct") else tiny_model(name, tmp_path / "model")
    rng, statuses = random.Random(name), set()
    with serving(model, max_seconds=0.3) as (url, service), ThreadPoolExecutor(8) as clients:
        service.engine.tuned = service.engine.settings(max_tokens=6)
        good = requests.Request("POST", f"{url}/caption", files={"image": png(noise(0))}).prepare()
        expected = send(good).json()
        for _ in range(ROUNDS):
            asked = [random_request(rng, url, expected["key"]) for _ in range(7)]
            *answers, last = clients.map(send, [*asked, good])
            assert last.json()["caption"] == expected["caption"]
            for answer in answers:
                statuses.add(answer.status_code)
                assert answer.status_code < 500, (answer.url, answer.request.body)
                if not answer.ok:
                    detail, field = answer.json()["detail"], answer.json()["field"]
                    assert not field or detail.startswith(f"{field}: ")
                    assert not re.search("Input should|Value error", detail)
    assert {200, 422} <= statuses
