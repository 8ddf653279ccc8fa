"""Rules of the layout that the import linter cannot state."""

import re
import subprocess
import sys
from pathlib import Path

import raycap

PRIVATE_RAY = re.compile(
    r"\bray(\.\w+)*(\.| import (\w+, )*)_[a-z]|ray\.train\.v2|ray\.experimental|__internal_"
    r"|_system_config|RAY_[a-z]|RAY_TRAIN_"
)


def test_one_module_uses_the_private_api_of_ray():
    root = Path(raycap.__file__).parent
    users = [file for file in root.rglob("*.py") if PRIVATE_RAY.search(file.read_text())]
    assert users == [root / "runtime/internals/__init__.py"]


def test_the_config_the_parsers_and_the_training_readers_load_no_torch():
    code = (
        "import sys, raycap.config, raycap.data.loader, raycap.stages.prepare.actors;"
        "import raycap.models.skeleton_key.vocabulary, raycap.models.vlm.inputs;"
        "raycap.config.Config(); raycap.config.Config(model={'family': 'vlm'});"
        "print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_the_gpu_tests_need_no_ray():
    code = "import sys, pytest; sys.modules['ray'] = None; sys.exit(pytest.main(['-qm', 'gpu']))"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[1], check=True)
