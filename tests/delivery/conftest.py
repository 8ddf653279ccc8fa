import pytest

from raycap.captioner import CaptionEngine, ScoredCaption
from tests.datasets import write_images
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
