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
