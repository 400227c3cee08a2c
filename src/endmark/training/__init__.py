"""Turns a data file, or a trainer's batches, into the rows that `checks/training` judges."""
