"""Atomic writes, locks and output directories."""
