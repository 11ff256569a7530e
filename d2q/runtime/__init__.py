"""Devices, mixed precision, compilation and CUDA graphs."""
