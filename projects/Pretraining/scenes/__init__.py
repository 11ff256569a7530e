"""Procedural generator of labeled aerial scenes."""
