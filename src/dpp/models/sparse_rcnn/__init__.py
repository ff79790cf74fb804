"""The Sparse R-CNN family, which includes nano."""
