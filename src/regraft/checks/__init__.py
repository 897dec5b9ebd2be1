"""The operations that only look: inspect, diff, compare and verify."""
