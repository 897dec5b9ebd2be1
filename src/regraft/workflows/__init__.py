"""What joins two operations."""
