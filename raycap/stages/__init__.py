"""The stages of a run. Only this package imports Ray."""
