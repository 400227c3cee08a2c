"""The server: OpenAI's and llama-server's routes, with the contract's tokens."""
