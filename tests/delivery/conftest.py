import io

import pytest
from PIL import Image

from raycap.captioner import CaptionEngine, CaptionJob, ScoredCaption, load_engine
from tests.datasets import write_images
from tests.delivery.photos import picture, write
from tests.served import tiny_model
from tests.stages.conftest import cli  # noqa: F401


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return tiny_model("sentence", tmp_path_factory.mktemp("run") / "model")


@pytest.fixture
def photos(tmp_path):
    write_images(tmp_path / "photos", ["1.png", "=2.png", "sub/é 3.png"])
    return tmp_path / "photos"


class Script:
    """Stands in for the search: its captions come in turn, each surer than the one before."""

    def __init__(self):
        self.captions = ["=A dog, 'runs'.", 'Zoë\'s "café" <b>&', "'-A cat\nsleeps."]
        self.calls, self.stop_at = 0, None

    def search(self, jobs):
        for job in jobs:
            job.captions = [] if job.error else [self._next()] * job.count

    def _next(self):
        if self.calls == self.stop_at:
            raise KeyboardInterrupt
        text, self.calls = self.captions[self.calls % len(self.captions)], self.calls + 1
        more = {"confidence": self.calls / 100, "keywords": ["dog", "red ball"]}
        return ScoredCaption(text, ["dog"], [[]], score=-1.0, **more)


@pytest.fixture
def script(monkeypatch):
    monkeypatch.setattr(CaptionEngine, "search", (made := Script()).search)
    return made


@pytest.fixture(scope="session")
def engine(model):
    return load_engine([model])


@pytest.fixture
def caption(cli, model, engine, monkeypatch):  # noqa: F811
    """`raycap caption`, with a model whose words tell the picture's width and the dial."""

    def decode(image, settings, count):
        call.count += 1
        width, dial = Image.open(io.BytesIO(image)).width, int(settings.skeleton_gamma)
        text = call.words.format(width=width, dial=dial)
        found = ScoredCaption(text, [], [], score=-1.0, confidence=0.5, keywords=["dog", "ball"])
        return CaptionJob(settings, captions=[found])

    def call(*arguments, dial=1):
        return cli("caption", model, *arguments, "--skeleton-gamma", dial)

    call.count, call.words = 0, "A dog {width} with ball {dial}."
    monkeypatch.setattr("raycap.captioner.load_engine", lambda _: engine)
    monkeypatch.setattr(
        CaptionEngine, "caption_all", lambda _, images, *rest: (decode(x, *rest) for x in images)
    )
    return call


@pytest.fixture
def library(tmp_path):
    """1.png to 3.png, which are 11 to 13 pixels wide."""
    return write(tmp_path / "library", {f"{n}.png": picture(10 + n) for n in (1, 2, 3)})
