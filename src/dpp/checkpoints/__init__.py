"""Model files: the project's own format, the released ones, and models by name."""
