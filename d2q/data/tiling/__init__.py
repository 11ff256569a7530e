"""Tiling of scenes, and sampling of training crops."""
