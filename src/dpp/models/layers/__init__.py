"""Layers and operations that model families share."""
