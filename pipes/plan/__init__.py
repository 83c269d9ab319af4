"""Turns a chain of stages into tables, an order and batches."""
