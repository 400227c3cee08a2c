"""Reads training data: the records of a file, and the example that each holds."""
