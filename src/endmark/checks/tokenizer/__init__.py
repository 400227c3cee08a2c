"""The tokenizer that a model needs, and the rules for an engine that gives other ids."""
