"""The built-in stages, with one file for each family."""
