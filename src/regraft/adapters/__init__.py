"""An adapter in any format, placing it on a base, and the exact patch."""
