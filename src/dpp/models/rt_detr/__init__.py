"""RT-DETR v1 and v2, on the layers of transformers."""
