"""The training loop. It knows torch.distributed, and nothing of Ray."""
