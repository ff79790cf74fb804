"""Tracks in video, with inference only on the frames that need it. No PyTorch."""
