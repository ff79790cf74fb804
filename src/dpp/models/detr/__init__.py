"""The DETR family."""
