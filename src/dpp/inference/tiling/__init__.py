"""Tiles for large images: the grid, the choice of tiles that a coarse pass makes, and merging."""
