"""From evidence to the one Contract that rules, repairs and the server all read. No I/O."""
