"""Commands that need no pipeline. They may use Ray, and never import a stage."""
