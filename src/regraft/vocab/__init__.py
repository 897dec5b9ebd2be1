"""Giving a model another tokenizer, and auditing the outcome."""
