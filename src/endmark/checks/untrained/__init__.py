"""Whether the token that ends an answer was ever trained. No metadata shows that, but a few rows of weights do."""
