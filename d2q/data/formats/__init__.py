"""Readers and writers of label formats. Every reader produces `annotations.ImageAnnotations`."""
