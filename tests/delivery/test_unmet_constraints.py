from raycap.captioner import CaptionEngine
from raycap.errors import ConstraintsNotMet


def test_an_image_without_a_fitting_caption_costs_the_others_nothing(
    cli, model, photos, monkeypatch
):
    search = CaptionEngine.search

    def failing(self, jobs):
        jobs[0].error = ConstraintsNotMet("No caption fits.")
        search(self, jobs)

    monkeypatch.setattr(CaptionEngine, "search", failing)
    status, printed, said = cli("caption", model, photos, "--sidecar", "txt")
    assert status == 1 and "1.png: No caption fits." in said
    assert len(printed.splitlines()) == len(list(photos.rglob("*.txt"))) == 2


def test_constraints_that_fit_no_image_are_named(cli, model, photos):
    status, printed, said = cli("caption", model, photos, "--max-chars", 1)
    assert (status, printed, said.count("found no caption that has at most 1")) == (1, "", 3)
