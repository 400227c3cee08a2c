"""Rules compare the contract with an engine's view. They neither print nor write."""
