"""Robust homography estimation between two rasters."""
