"""Running inference engines: one interface, and one module for each engine."""
