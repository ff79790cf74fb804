"""Running a model on images. PyTorch is imported only by the modules that need it."""
