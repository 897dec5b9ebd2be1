"""The difference between two models' weights, its singular vectors and its rank."""
