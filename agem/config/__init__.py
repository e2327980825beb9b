"""One strict config: defaults, then a preset, then a file, then overrides."""
