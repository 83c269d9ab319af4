"""Lazy tensors, which are read or computed only when they are written into a batch."""
