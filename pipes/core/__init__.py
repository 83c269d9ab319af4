"""The building blocks of stages: base classes, the table, rows, randomness and argument checks."""
