"""mergekit's recipe language."""
