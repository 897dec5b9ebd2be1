"""Capturing and restoring the adapter of a live PEFT model."""
