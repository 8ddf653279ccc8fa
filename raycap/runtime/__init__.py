"""Starting or joining Ray, sharing out its resources, and running work on it."""
