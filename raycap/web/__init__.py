"""What people look at: the run report, attention pictures and the server."""
