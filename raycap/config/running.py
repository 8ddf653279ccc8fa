"""Settings that say where a run works and reports, and leave its model as it is."""

import re
from typing import Annotated, Self

from pydantic import Field, model_validator

from raycap.config.section import Count, Positive, Section


class ResourceConfig(Section):
    """How the work is spread. These may change when a run resumes; null picks by the cluster."""

    workers: Count | None = None
    """Training workers. Null is one a GPU while each gets 16 images, or else one a CPU, up to 4."""
    min_workers: Count = 1
    """Training goes on with this few while nodes are missing. Set it to `workers` for a fixed
    count."""
    restarts: Annotated[int, Field(ge=0)] = 10
    """How often training may lose a worker before the run stops"""
    wait_seconds: Positive = 1800.0
    """How long a stage waits for nodes that can run it"""
    parsers: Count | None = None
    """Parser actors. Null is one a CPU, up to 8 for the chunker."""
    encoders: Count | None = None
    """Encoder actors. Null is one a GPU, or else one a CPU."""
    gpu: bool | None = None
    """False keeps off the GPUs; true insists on them"""
    checkpoint_seconds: Annotated[float, Field(ge=0)] = 60.0
    """Time between checkpoints inside an epoch"""


class TrackingConfig(Section):
    """Where curves and trials go besides TensorBoard. These may change when a run resumes."""

    mlflow: str | None = None
    """An MLflow tracking URI, for training's curves and Tune's trials"""
    wandb: str | None = None
    """A Weights & Biases project, for the same"""

    @model_validator(mode="after")
    def _holds_no_secret(self) -> Self:
        if re.search(r"(^https?://|//[^/]*:)[^/]*@|[?&]\w*(password|token)=", self.mlflow or ""):
            raise ValueError(
                "mlflow: a password here would be stored with the run. "
                "Put it in MLFLOW_TRACKING_PASSWORD."
            )
        return self
