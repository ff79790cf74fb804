"""D-FINE, which extends RT-DETR, on the layers of transformers."""
