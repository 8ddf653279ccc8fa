import numpy as np
import pytest

from raycap.web.report.charts import Chart, at_the_edge, cider_histogram, search_plots


def test_every_point_lies_within_the_axes():
    rng = np.random.default_rng(0)
    for _ in range(300):
        scale, shift = 10.0 ** rng.integers(-15, 4), rng.choice([0, 0.6, -3])
        points = (shift + scale * rng.random((rng.integers(1, 5), 2))).tolist()
        chart = Chart("title", "x", "", dots=points)
        for x, y in points:
            assert chart.x.start <= chart.x(x) <= chart.x.end
            assert chart.y.end <= chart.y(y) <= chart.y.start
        assert 2 <= len(set(chart.y.ticks)) == len(chart.y.ticks) <= 7


@pytest.mark.parametrize("ciders", [[0.0], [0.0, 0.0], [10.0, 0.3], [1e-9, 0], [0.6, 0.3 * 2]])
def test_the_histogram_counts_every_image(ciders):
    assert sum(count for _, count in cider_histogram(np.array(ciders)).bars) == len(ciders)


def searched(scores):
    rows = [
        {"skeleton_gamma": gamma, "skeleton_beam": beam, "CIDEr": score - beam, "words": 8}
        for gamma, score in enumerate(scores)
        for beam in (1, 2)
    ]
    return {"all": rows, "best": max(rows, key=lambda row: row["CIDEr"])}


def test_a_search_plot_joins_the_best_at_each_value_and_marks_the_winner():
    by_beam, by_gamma, _ = search_plots(searched([3, 5, 4]), "CIDEr")
    assert by_gamma.lines["best"] == [(0, 2), (1, 4), (2, 3)] and by_gamma.star == (1, 4)
    assert by_beam.lines["best"] == [(1, 4), (2, 3)] and len(by_beam.dots) == 6


@pytest.mark.parametrize(
    ("scores", "edge"), [([3, 5, 4], False), ([3, 4, 5], True), ([4, 4, 4], False), ([4], False)]
)
def test_only_a_clear_winner_at_an_end_is_at_the_edge(scores, edge):
    assert at_the_edge(searched(scores), "CIDEr", {"skeleton_gamma"}) == ["skeleton_gamma"] * edge
