"""The implementations of `d2q check`, `convert` and `split`."""
