"""Implements the cache on a local disk, which all processes of a machine share."""
