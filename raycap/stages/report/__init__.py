"""Gathering what the report and the model card show."""
