"""Jobs, the runner that executes them, and the round that writes an output."""
