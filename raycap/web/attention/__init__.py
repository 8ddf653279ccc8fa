"""Pictures of where a model looked, for the report and for `raycap caption --attention`."""
