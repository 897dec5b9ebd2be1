"""How much text a transplant is measured on."""

LEAST_TOKENS = 32
DEFAULT_TOKENS = 4000
"""Half of what `compare` takes, since three models read it."""
