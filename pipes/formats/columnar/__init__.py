"""Reads Parquet and Arrow files whose rows are samples.

A cell is always read from uncompressed Arrow: from the file itself, or else from a copy of its row group in the cache.
"""
