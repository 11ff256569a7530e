"""Tiled inference from a model file. This package needs neither Detectron2 nor a compiler."""
