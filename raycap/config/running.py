"""Settings that say where a run works and reports, and leave its model as it is."""

import re
from typing import Annotated, Self

from pydantic import Field, model_validator

from raycap.config.section import Count, Positive, Section


class ResourceConfig(Section):
    """How the work is spread. These may change when a run resumes; null picks by the cluster."""

    workers: Count | None = None
    """Training workers. Null: one per GPU, with at least 16 images of a batch each; without GPUs,
    one per CPU, up to 4."""
    min_workers: Count = 1
    """Fewest workers to train with while nodes are missing. Set it to `workers` for a fixed
    count."""
    restarts: Annotated[int, Field(ge=0)] = 10
    """Maximum restarts after a training worker dies"""
    wait_seconds: Positive = 1800.0
    """How long a stage waits for nodes before the run fails"""
    parsers: Count | None = None
    """Parser actors. Null: one per CPU, up to 8 for the chunker."""
    encoders: Count | None = None
    """Encoder actors. Null: one per GPU, or else one per CPU."""
    gpu: bool | None = None
    """True requires GPUs, and false avoids them. Null: use them if there are any."""
    checkpoint_seconds: Annotated[float, Field(ge=0)] = 60.0
    """Seconds between checkpoints within an epoch"""


class TrackingConfig(Section):
    """Where curves and trials go besides TensorBoard. These may change when a run resumes."""

    mlflow: str | None = None
    """MLflow tracking URI, for training curves and Tune trials"""
    wandb: str | None = None
    """Weights & Biases project, for the same"""

    @model_validator(mode="after")
    def _holds_no_secret(self) -> Self:
        if re.search(r"(^https?://|//[^/]*:)[^/]*@|[?&]\w*(password|token)=", self.mlflow or ""):
            raise ValueError(
                "mlflow: a password here would be stored with the run. "
                "Put it in MLFLOW_TRACKING_PASSWORD."
            )
        return self
