"""`regraft quantize`: choosing each tensor's type, and how its weights are rounded."""
