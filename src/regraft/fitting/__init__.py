"""Fitting a model to teachers on text. `fit.fit` runs the steps; an operation says what to start from, and which."""
