"""The HTTP application, without Ray."""

import asyncio
import http.client
import io
import json
import select
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace

import jsonschema
import numpy as np
import pytest
import requests
from PIL import Image

from raycap import Captioner, RaycapError
from raycap.config import DecodeConfig
from raycap.config.decoding import CONSTRAINTS
from raycap.data.authors import Stamp, picture_digest
from raycap.models.confidence import Probit
from raycap.runs.loading import load_model
from raycap.storage import Location
from raycap.web.server import uploads
from raycap.web.server.schema import AllRequestSettings, ServerOptions
from raycap.web.server.service import Service
from tests.delivery.photos import described, packet, photo
from tests.models.vlm.tiny import saved
from tests.served import noise, png, serving, stalled_uploads, tiny_model
from tests.servers import wait_until

IMAGE = png(noise(0))
LIMIT = 50_000
WEBSOCKET = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": "A" * 22 + "==",
}
FORM = {"Content-Type": "multipart/form-data; boundary=b"}
FORM_START = b'--b\r\nContent-Disposition: form-data; name="image"; filename="a"\r\n\r\n'


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model("paragraph", tmp_path_factory.mktemp("run") / "model")


@pytest.fixture(scope="module")
def server(model):
    with serving(model, max_upload_mb=LIMIT / 1e6, max_requests=2) as url_and_service:
        yield url_and_service


@pytest.fixture
def url(server):
    yield server[0]
    assert post(server[0]).ok, "the server stays up"


def post(url, image=IMAGE, **settings):
    return requests.post(f"{url}/caption", files={"image": image}, data=settings, timeout=60)


def health(url):
    return requests.get(f"{url}/health", timeout=60).json()


@pytest.mark.parametrize(
    ("name", "dials", "attends"),
    [
        ("sentence", {"skeleton_gamma", "attribute_gamma"}, True),
        ("paragraph", {"skeleton_gamma", "attribute_gamma", "stop_threshold"}, True),
        ("plain", {"skeleton_gamma"}, False),
    ],
)
def test_each_kind_of_model_answers_as_in_python(tmp_path, name, dials, attends):
    model = tiny_model(name, tmp_path / "model")
    with serving(model) as (url, _):
        about = requests.get(f"{url}/model").json()
        found = post(url, attention=True, skeleton_words=3).json()
    assert asdict(Captioner.load(model).caption(IMAGE, skeleton_words=3)[0]).items() < found.items()
    assert {name for name in about["settings"] if name.endswith(("gamma", "threshold"))} == dials
    assert set(about["dials"]) == dials and about["family"] == "skeleton_key"
    assert about["attention"] == attends == bool(found["attention"])
    if attends:
        maps = np.array(found["attention"]["maps"])
        assert maps.shape == (len(found["skeleton"]), 2, 2)
        assert maps.sum((1, 2)) == pytest.approx(1, abs=1e-3)


def test_other_settings_do_not_encode_the_image_again(url, model):
    image = png(noise(1))
    first, encoded = post(url, image).json(), health(url)["images_encoded"]
    again = requests.get(f"{url}/caption/{first['key']}", {"attribute_gamma": -9}).json()
    expected = Captioner.load(model).caption(image, attribute_gamma=-9)[0].caption
    assert first["caption"] != again["caption"] == expected
    in_query = requests.post(f"{url}/caption?attribute_gamma=-9", files={"image": image})
    assert in_query.json() == again
    assert health(url)["images_encoded"] == encoded
    assert requests.get(f"{url}/caption/unknown").status_code == 404


def test_the_n_best_come_with_their_scores(url, model):
    assert post(url).json()["n_best"] is None
    expected = Captioner.load(model).n_best(IMAGE, 3, no_repeat=2)[0]
    assert post(url, n_best=3, no_repeat=2).json()["n_best"] == list(map(asdict, expected))


@pytest.mark.parametrize(
    ("sent", "status", "cause"),
    [
        ({"files": {"image": b"junk"}}, 422, "image: not an image"),
        ({"files": {"image": b""}}, 422, "image: the file is empty"),
        ({"files": {"image": IMAGE[:200]}}, 422, "image: the image cannot be decoded"),
        ({"files": {"image": bytes(LIMIT + 1)}}, 413, "larger than 0.05 MB"),
        ({"files": {"photo": IMAGE}}, 422, "image: the form has no such file"),
        ({"files": {"image": (None, "photo.jpg")}}, 422, "image=@photo.jpg"),
        ({"files": [("image", IMAGE), ("image", IMAGE)]}, 400, "Too many files"),
        ({"data": IMAGE}, 415, "no multipart form"),
        ({"data": b"junk", "headers": FORM}, 400, "multipart"),
        ({"data": b"junk", "headers": {"Content-Type": "multipart/form-data"}}, 400, "boundary"),
    ],
)
def test_a_bad_upload_is_refused_with_its_cause(url, sent, status, cause):
    answer = requests.post(f"{url}/caption", **sent)
    assert answer.status_code == status and cause in answer.json()["detail"]


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("max_chars", "abc", "'abc' is not a whole number from 1 to 10,000."),
        ("skeleton_beam", 11, "'11' is not a whole number from 1 to 10."),
        ("skeleton_words", 1.5, "'1.5' is not a whole number from 1 to 40."),
        ("attribute_gamma", "nan", "'nan' is not a number from -10 to 10."),
        ("skeleton_gamma", "1e300", "'1e300' is not a number from -10 to 10."),
        ("plain", "maybe", "'maybe' is neither true nor false."),
        ("sentences", "9" * 5000, "too long, at 5,000 characters."),
        ("max_tokens", 257, "'257' is not a whole number from 1 to 256."),
        ("prompt", "x" * 1001, "it has 1,001 characters, and 1,000 is the most."),
        ("prompt", "Describe it.", "a skeleton_key model takes none."),
        ("require", "a,b,c,d,e", "5 words or phrases, and 4 is the most."),
        ("ban", "!?", "'!?' holds no word."),
        ("prefix", "x" * 201, f"'{'x' * 20}…' has 201 characters, and 200 is the most."),
    ],
    ids=lambda value: str(value)[:16],
)
def test_a_bad_setting_is_refused_by_name(url, name, value, cause):
    answer = post(url, **{name: value})
    assert answer.status_code == 422
    assert answer.json() == {"detail": f"{name}: {cause}", "field": name}


def test_an_unknown_setting_is_refused_with_the_nearest_name(url):
    answer = post(url, skeleton_gama=1).json()
    assert answer["detail"].endswith("Did you mean 'skeleton_gamma'?") and answer["field"] is None


def test_the_caption_in_the_file_is_given_if_asked_for(url):
    captioned = photo(xmp=packet(described("A kite at dusk.")))
    found = [post(url, x, embedded=True).json()["embedded"] for x in (captioned, IMAGE)]
    assert found == [[{"text": "A kite at dusk.", "is_models": False}], []]
    assert post(url, captioned).json()["embedded"] is None


def test_the_stamp_marks_the_caption_as_a_models_for_this_picture(url):
    found = post(url).json()
    made = Stamp.of(found["caption"], found["keywords"], picture_digest(IMAGE))
    assert Stamp.parse(found["stamp"]) == made


@pytest.mark.parametrize(
    ("path", "headers"),
    [
        ("page/%00", {}),
        ("page/" + "a" * 5000, {}),
        ("", {"Range": "bytes=9-1,x"}),
        ("page/main.js", {"If-Modified-Since": "never", "Range": "bytes=99999999-"}),
        ("page/main.js", WEBSOCKET),
        ("model", WEBSOCKET),
    ],
    ids=lambda value: str(value)[:16],
)
def test_an_odd_request_gives_no_500(url, path, headers):
    assert 400 <= requests.get(f"{url}/{path}", headers=headers, timeout=60).status_code < 500


def test_constraints_hold_from_the_form_and_from_the_query(url, model):
    rules = {"max_chars": 60, "ban": ["dog", ",".join(f"word{n}" for n in range(40))]}
    [expected] = Captioner.load(model).caption(IMAGE, **rules)
    free, found = post(url).json(), post(url, **rules).json()
    assert "dog" in free["caption"] and "dog" not in found["caption"]
    assert found["caption"] == expected.caption and len(found["caption"]) <= 60
    assert requests.get(f"{url}/caption/{found['key']}", rules).json() == found
    assert set(requests.get(f"{url}/model").json()["constraints"]) == CONSTRAINTS


def test_constraints_that_cannot_hold_are_refused_with_the_models_message(url, model):
    rules = {"ban": "dog", "require": "dog"}
    with pytest.raises(RaycapError) as expected:
        Captioner.load(model).caption(IMAGE, **rules)
    answer = post(url, **rules)
    assert (answer.status_code, answer.json()["detail"]) == (422, str(expected.value))


def test_a_calibration_in_the_models_folder_gives_the_confidence(tmp_path):
    model = tiny_model("sentence", tmp_path / "model")
    probit = Probit(images=9, bias=1, weights=(0, 0, 0, 0), least_familiar=-1, fade=1)
    replace(load_model(model, "cpu").calibration, probit=probit).save(Location.of(model))
    with serving(model) as (url, _):
        found = post(url).json()
    assert found["calibrated"] and found["confidence"] == pytest.approx(0.841, abs=1e-3)  # Φ(1)


def test_a_vlm_takes_constraints_and_gives_an_uncalibrated_confidence():
    with serving(saved("qwen")) as (url, _):
        offered = requests.get(f"{url}/model").json()["constraints"]
        found = post(url, prefix="A red", max_chars=30, max_tokens=12).json()
    assert set(offered) == CONSTRAINTS
    assert found["caption"].startswith("A red") and len(found["caption"]) <= 30
    assert 0 < found["confidence"] < 1 and not found["calibrated"]


def test_a_search_that_fails_for_one_image_fails_only_its_request(server, url, monkeypatch):
    engine, searched = server[1].engine, []
    generate, spoilt = engine.model.generate, png(noise(2))
    [encoder] = engine.encoders
    [unlucky] = encoder.encode([encoder.transform(spoilt)])

    def failing(features, settings, count):
        searched.append(len(features))
        if any(np.allclose(row, unlucky, atol=1e-2) for row in features):
            raise RaycapError("No caption is that short.")
        return generate(features, settings, count)

    monkeypatch.setattr(engine.model, "generate", failing)
    settings = [engine.tuned.updated(max_chars=most) for most in (80, 80, 90)]
    jobs = list(map(engine.decode, (IMAGE, spoilt, IMAGE), settings))
    engine.run(jobs)
    assert [len(job.captions) for job in jobs] == [1, 0, 1] and searched == [2, 1, 1, 1]
    assert isinstance(jobs[1].error, RaycapError)
    answer = post(url, spoilt, max_chars=80)
    assert (answer.status_code, answer.json()["detail"]) == (422, "No caption is that short.")


def unfinished_upload(url, headers, body):
    """The answer to a request whose end is never sent."""
    connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=60)
    connection.request("POST", "/caption", body, FORM | headers)
    with connection.getresponse() as answer:
        status = answer.status
    connection.close()
    return status


def test_limits_hold_before_the_body_has_ended(url, monkeypatch):
    assert unfinished_upload(url, {"Content-Length": 10**9}, FORM_START) == 413
    chunk = FORM_START + bytes(2 * LIMIT)
    chunked = b"%x\r\n%s\r\n" % (len(chunk), chunk)
    assert unfinished_upload(url, {"Transfer-Encoding": "chunked"}, chunked) == 413
    with monkeypatch.context() as patch:
        patch.setattr(uploads, "SECONDS_TO_UPLOAD", 0.05)
        assert unfinished_upload(url, {"Content-Length": 1000}, FORM_START) == 408


def test_stalled_uploads_are_bounded_and_give_way_to_others(url, monkeypatch):
    monkeypatch.setattr(uploads, "SECONDS_OF_GRACE", 1e9)
    with stalled_uploads(url, 1, bytes(LIMIT)), stalled_uploads(url, 63) as stalled:
        wait_until(lambda: health(url)["uploads"] == 64)
        assert post(url).status_code == 503
        monkeypatch.setattr(uploads, "SECONDS_OF_GRACE", 0)
        assert post(url).ok and health(url)["uploads"] == 63
        [displaced], _, _ = select.select(stalled, [], [], 60)
        assert displaced.recv(12) == b"HTTP/1.1 408"
    wait_until(lambda: health(url)["uploads"] == 0)


def test_a_preview_is_the_image_as_the_encoder_reads_it(url):
    file, exif = io.BytesIO(), Image.Exif()
    exif[0x0112] = 6  # To be turned a quarter.
    Image.new("RGBA", (40, 20), (255, 0, 0, 128)).save(file, "TIFF", exif=exif)
    answer = requests.post(f"{url}/preview", files={"image": file.getvalue()})
    shown = Image.open(io.BytesIO(answer.content))
    assert (shown.format, shown.height / shown.width) == ("JPEG", 2)
    assert shown.getpixel((9, 9)) == pytest.approx((255, 127, 127), abs=3)
    assert requests.post(f"{url}/preview", files={"image": b"junk"}).status_code == 422


def test_a_preview_makes_no_second_copy_of_a_large_image(model, monkeypatch):
    content, new, sizes = png(np.zeros((3000, 3000, 4), np.uint8)), Image.Image._new, []

    def recording(image, core):
        sizes.append(core.size)
        return new(image, core)

    monkeypatch.setattr(Image.Image, "_new", recording)
    with serving(model) as (url, _):
        assert requests.post(f"{url}/preview", files={"image": content}).ok
    assert (1024, 1024) in sizes and (3000, 3000) not in sizes


def test_a_prompt_may_be_as_long_as_the_schema_says():
    assert uploads.read_settings([("prompt", "x" * 1000)]).prompt == "x" * 1000


def test_overload_is_refused_and_health_answers_while_the_model_works(server, url, monkeypatch):
    engine, free = server[1].engine, threading.Event()
    run = engine.run
    monkeypatch.setattr(engine, "run", lambda jobs: free.wait(60) and run(jobs))
    with ThreadPoolExecutor() as clients:
        admitted = [clients.submit(post, url) for _ in range(2)]
        wait_until(lambda: health(url)["requests"] == 2)
        refused = post(url)
        free.set()
    assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
    assert [answer.result().status_code for answer in admitted] == [200, 200]


def test_requests_that_wait_for_the_model_share_batches_of_a_bounded_size(model, monkeypatch):
    images, sizes, free = [png(noise(n) // (n + 1)) for n in range(6)], [], threading.Event()
    service = Service(ServerOptions(model=str(model), batch_size=3), "cpu")
    run = service.engine.run

    def held(jobs):
        sizes.append(len(jobs))
        free.wait(60)
        run(jobs)

    async def crowd():
        request = uploads.read_settings([])
        tasks = []
        for waiting, image in enumerate([*images, IMAGE]):
            tasks.append(asyncio.create_task(service.caption(image, request)))
            await asyncio.to_thread(wait_until, lambda n=waiting: sizes and len(queue) == n)
        tasks.pop().cancel()
        await asyncio.sleep(0.01)
        free.set()
        return await asyncio.gather(*tasks)

    queue = service.batcher.ordinary
    monkeypatch.setattr(service.engine, "run", held)
    answers = asyncio.run(crowd())
    assert list(filter(None, sizes)) == [1, 3, 2], "the cancelled request is dropped"
    assert (service.batcher.images_encoded, service.batcher.encoder_batches) == (6, 3)
    assert service.requests == 0
    expected = Captioner.load(model).caption(images)
    assert [answer.caption for answer in answers] == [found.caption for found in expected]


def test_the_attention_box_is_what_a_cropping_encoder_sees(tmp_path):
    model = tiny_model("sentence", tmp_path / "model")
    description = json.loads((file := model / "encoder" / "encoder.json").read_text())
    description["config"]["resize"] = 51
    file.write_text(json.dumps(description))
    # Red counts the columns, and green the rows.
    rows, columns = np.mgrid[0:255:300j, 0:255:700j]
    image = png(np.dstack([columns, rows, rows]).round().astype(np.uint8))
    with serving(model) as (url, service):
        box = post(url, image, attention=True).json()["attention"]["box"]
    seen, half_a_pixel = service.engine.encoders[0].transform(image) / 255, 0.5 / 51
    edges = [*seen[0, 0, :2] - half_a_pixel, *seen[-1, -1, :2] + half_a_pixel]
    assert box == pytest.approx(edges, abs=0.005)


def test_openapi_describes_the_form_and_the_answer(url):
    description = requests.get(f"{url}/openapi.json").json()
    route = description["paths"]["/caption"]["post"]
    form = route["requestBody"]["content"]["multipart/form-data"]["schema"]
    extras = {"image", "attention", "n_best", "embedded"}
    assert set(form["properties"]) == extras | set(DecodeConfig.model_fields)
    for answer in (post(url, attention=True), post(url, b"junk")):
        schema = route["responses"][str(answer.status_code)]["content"]["application/json"]
        jsonschema.validate(answer.json(), description | schema["schema"])


def test_the_ends_of_every_range_work(url):
    fields = AllRequestSettings.model_json_schema()["properties"]
    numbers = DecodeConfig.model_fields.keys() - {"prompt", "plain", *CONSTRAINTS}
    for end in ("minimum", "maximum"):
        assert post(url, **{n: fields[n]["anyOf"][0][end] for n in numbers}).ok


def test_the_page_may_load_nothing_from_elsewhere(url):
    page = requests.get(url)
    policy = [rule.split() for rule in page.headers["Content-Security-Policy"].split(";")]
    assert ["default-src", "'none'"] in policy and "<title>raycap" in page.text
    assert {source for _, *sources in policy for source in sources} == {"'none'", "'self'"}
    assert requests.get(f"{url}/page/main.js").headers["Content-Type"].startswith("text/javascript")
    for path in ("docs", "redoc", "page/missing.js"):
        assert requests.get(f"{url}/{path}").status_code == 404
