"""Reads and lists files behind URLs."""
