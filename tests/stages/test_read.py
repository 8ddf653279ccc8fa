import pytest

import raycap
from tests.datasets import write_table


def test_an_image_that_a_task_cannot_open_fails_the_dataset(shared_ray, tmp_path):
    dataset = raycap.read(write_table(tmp_path, 5))
    (tmp_path / "images/3.png").unlink()
    with pytest.raises(raycap.RaycapError, match=r"3\.png"):
        dataset.take_all()
