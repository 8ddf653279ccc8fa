import atexit
import gc
import os
import shutil
import tempfile
from pathlib import Path

from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

# Before any import reads them: tests download nothing, and are quicker on one thread.
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_ENDPOINT"] = "http://127.0.0.1:9"
os.environ["OMP_NUM_THREADS"] = "1"
os.environ.pop("RAY_ADDRESS", None)
# No test may meet the user's own AWS account, or ask a cloud who it is.
for name in [name for name in os.environ if name.startswith("AWS_")]:
    del os.environ[name]
os.environ["AWS_CONFIG_FILE"] = os.environ["AWS_SHARED_CREDENTIALS_FILE"] = os.devnull
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false"}
os.environ["RAYCAP_RETRY_SECONDS"] = "20"
os.environ["WANDB_MODE"] = "offline"
os.environ.pop("RAYCAP_TRUST_REMOTE_CODE", None)
os.environ.pop("RAYCAP_TOKEN", None)
os.environ["RAYCAP_MODELS"] = tempfile.mkdtemp(prefix="raycap-models-")
atexit.register(shutil.rmtree, os.environ["RAYCAP_MODELS"], ignore_errors=True)
# Ray's processes must find the toy family and the node provider.
paths = [str(Path(__file__).with_name("plugin")), os.environ.get("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


def pytest_collection_finish():
    """Each full collection would take a second, to look through the imported libraries."""
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # Or triton reports leaks at exit.


def pytest_ignore_collect(collection_path, config):
    """Merely collecting the other tests would need Ray, which a GPU machine may lack."""
    if config.option.markexpr == "gpu" and collection_path.parent == Path(__file__).parent:
        return collection_path.name != "gpu"
    return None
