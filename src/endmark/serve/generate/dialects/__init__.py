"""Other chat APIs. Each converts its request to a `Chat`, and converts the chunks of the reply to its own events."""
