"""Tensors that are not read or computed until their place in a batch is known."""
