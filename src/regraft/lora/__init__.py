"""The LoRA operations."""
