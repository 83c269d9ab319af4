"""Making batches: the runner, the collator, executors, shared memory and devices."""
