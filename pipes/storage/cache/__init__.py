"""The cache on a local disk, which the processes of a machine share."""
