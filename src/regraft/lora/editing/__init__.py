"""The `adapter` commands. They work on files, and never build a model's weights."""
