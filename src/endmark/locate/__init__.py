"""From a name that a user typed to the bytes that it stands for."""
