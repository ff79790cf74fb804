"""The detectors: Sparse R-CNN in all its sizes, and DETR."""
