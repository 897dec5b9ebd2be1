"""`regraft prune`: fewer experts, layers or tokens, chosen by measuring."""
