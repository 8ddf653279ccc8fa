"""The pipeline, and a folder for each of its stages."""
