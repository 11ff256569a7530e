"""Raster input and output: decoding, georeferencing, contrast stretching and resampling."""
