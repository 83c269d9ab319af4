"""A batch as a contact sheet."""
