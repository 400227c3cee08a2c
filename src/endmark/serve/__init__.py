"""The server: OpenAI's and llama-server's routes, with the special tokens that the model needs."""
