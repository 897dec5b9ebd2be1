"""The Modelfile, from which `ollama create` makes a model."""
