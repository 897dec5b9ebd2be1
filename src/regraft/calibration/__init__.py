"""Fitting temperatures, so that the probabilities of a model that chooses among options can be trusted."""
