"""GGUF, the format of llama.cpp and Ollama: the file, and how a model and its tokenizer map to it and back."""
