import pytest

from raycap.runs import RunFolder
from raycap.stages.report import write_model_card
from raycap.storage import Location
from tests.stored_runs import enter_project


@pytest.mark.parametrize(
    ("name", "network", "other"),
    [("transformer", "transformer", "LSTM"), ("finished", "LSTM", "transformer")],
)
def test_the_card_names_the_network_that_the_model_has(tmp_path, monkeypatch, name, network, other):
    run = enter_project(tmp_path, monkeypatch, name)
    (run / "model/README.md").unlink()
    write_model_card(RunFolder(Location.of(run)))
    card = (run / "model/README.md").read_text()
    assert f"{network} writes" in card and other not in card
