"""Writing a model or an adapter as GGUF."""
