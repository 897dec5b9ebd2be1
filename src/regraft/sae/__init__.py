"""From a model, a sparse autoencoder and some text to a vec bank and a score."""
