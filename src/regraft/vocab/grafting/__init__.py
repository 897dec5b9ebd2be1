"""How `transplant` builds its output."""
