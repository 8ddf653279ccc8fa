"""Java programs: their jars, and running them under a time limit."""
