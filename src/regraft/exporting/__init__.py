"""A checkpoint as another program wants it: GGUF for llama.cpp and Ollama, or compressed-tensors for vLLM."""
