"""The functions behind the commands. `endmark` re-exports the public ones."""
