"""From an argument to a checkpoint or an adapter."""
