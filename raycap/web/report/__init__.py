"""A run's report, its model card, and the page of an audit."""
