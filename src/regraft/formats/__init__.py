"""File formats, regraft's own and other tools'. Nothing here knows what a model is."""
