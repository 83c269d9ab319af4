"""Defines every stored format, with its frozen names and its migrations. A released format never changes."""
