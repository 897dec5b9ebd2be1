"""The merge methods, as formulas on tensors. They call only tensors' own methods, so importing them costs no torch."""
