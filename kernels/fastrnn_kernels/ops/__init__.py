"""The autograd boundary, and the forward and backward passes of a layer. This code runs on the host."""
