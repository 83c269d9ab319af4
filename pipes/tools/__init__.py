"""Tools that run over a whole dataset: check, precompute, inspect and preview."""
