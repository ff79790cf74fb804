"""`dpp annotate`: a model's detections as a data set for people to correct."""
