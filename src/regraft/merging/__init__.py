"""Merging: from a recipe, through aligned inputs, to values that are merged as they are read."""
