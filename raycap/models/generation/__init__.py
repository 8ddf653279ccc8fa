"""Beam search, sampling and ensembles, for any model that predicts the next token."""
