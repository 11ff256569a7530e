"""Dataset loading: scan the directory layout, read labels, pair them with images, and assign splits."""
