"""What transformers knows about a model: its module names, ties, config and tokenizer."""
