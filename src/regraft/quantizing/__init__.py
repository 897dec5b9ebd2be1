"""`regraft quantize`: rounding a model's weights, and writing them as GGUF or as compressed-tensors."""
