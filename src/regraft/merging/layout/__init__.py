"""Which tensors of the inputs make which tensor of the output."""
