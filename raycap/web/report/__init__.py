"""A run's report and its model card, from facts that `stages/report.py` gathers."""
