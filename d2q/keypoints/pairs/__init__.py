"""Image pairs with ground-truth correspondences, for training and evaluation."""
