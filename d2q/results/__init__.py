"""Readers and writers of detections, with one module per file format."""
