"""A run's report and its model card, from the summary that the report stage gathers."""
