"""The training loop shared by the detector and the image matcher."""
