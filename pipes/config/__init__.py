"""Builds a Loader from YAML and the common options."""
