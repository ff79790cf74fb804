"""Images, video and labelled data sets. Nothing here imports PyTorch."""
