"""The runtimes that execute a model on resized images."""
