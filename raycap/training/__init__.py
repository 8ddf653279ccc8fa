"""The training loop. It knows torch.distributed, and nothing of Ray."""

from raycap.training.checkpoints import Checkpoints, TrainerState
from raycap.training.plan import TrainingPlan
from raycap.training.tensorboard import TensorBoardLogger
