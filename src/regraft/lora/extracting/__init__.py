"""The inside of `extract`."""
