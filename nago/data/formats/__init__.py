"""The ways in which data lie on a disk. Each is a `Format`."""
