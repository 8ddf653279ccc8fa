"""Captioning and scoring the test set."""
