"""Users' caption files and image folders."""
