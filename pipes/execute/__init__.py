"""Makes batches: the driver, the runner, the collator, the executors, shared memory and devices."""
