"""The stages, a file a family."""
