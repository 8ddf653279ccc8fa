import subprocess
import sys

import pytest

from raycap.recipes import load_config
from raycap.web.report.summary import RunSummary


@pytest.mark.parametrize(("family", "other"), [("skeleton_key", 0), ("vlm", 3)])
def test_a_setting_counts_as_changed_from_the_default_of_its_family(family, other):
    def changed(settings):
        config = load_config("default", {"model.family": family} | settings)
        rows = RunSummary("run", "data", config).setting_groups()["decode"]
        return [row.name for row in rows if row.changed]

    assert changed({}) == []
    assert changed({"decode.no_repeat": other}) == ["no_repeat"]


def test_the_card_gives_every_numeric_setting_that_the_model_reads_even_if_it_is_off():
    config = load_config("default", {"decode.no_repeat": 0})
    rows = RunSummary("run", "data", config).decoding_rows(config.decode)
    assert (rows["no_repeat"], rows["skeleton_gamma"]) == ("0", "0.1")
    assert not rows.keys() & {"stop_threshold", "plain", "ban", "max_chars"}


def test_dropped_captions_do_not_count_as_problems():
    def rows(share):
        config = load_config("default", {"audit.drop": share} if share else {})
        return RunSummary(
            "run", "data", config, problems=[{"where": "a", "cause": "b"}]
        ).data_rows()

    assert rows(0) == {"Problems in the data": "1"}
    assert rows(0.05) == {"Training captions dropped": "the worst 5%"}


def test_the_audits_page_loads_no_torch():
    code = "import sys, raycap.web.report.pages; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
