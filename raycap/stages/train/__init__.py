"""The training loop on Ray Train, and the hyperparameter search on Ray Tune."""
