"""A run's folder, its lock and its files."""
