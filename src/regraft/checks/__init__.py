"""The commands that only look: inspect, diff and verify."""
