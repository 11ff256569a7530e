"""Argument parsing and printing. Commands import heavy modules lazily, so that the CLI starts quickly."""
