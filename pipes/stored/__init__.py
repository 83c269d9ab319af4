"""The names and rules that stored data depends on. Nothing here may change once it has been released."""
