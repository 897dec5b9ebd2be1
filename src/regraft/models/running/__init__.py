"""Running a model, and measuring what it predicts."""
