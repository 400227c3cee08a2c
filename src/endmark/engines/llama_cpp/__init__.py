"""llama.cpp, which Ollama and llama-cpp-python are built on too."""
