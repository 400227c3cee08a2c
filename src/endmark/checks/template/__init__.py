"""Whether the chat template works, and renders as the source does."""
