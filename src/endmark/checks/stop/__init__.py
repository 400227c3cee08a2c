"""Which tokens must end generation, and the rules for an engine that stops elsewhere."""
