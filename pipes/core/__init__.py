"""What a stage is written with: the kinds of stage, the table, rows, randomness and arguments."""
