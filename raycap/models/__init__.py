"""Encoders, decoders and beam search, in plain single-device PyTorch."""
