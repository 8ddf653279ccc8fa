"""Images and captions on their way from a user's files to training batches."""
