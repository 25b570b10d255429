"""From the graph of ATen operators to the IR, by way of a draft whose leaves still name parts of tensors."""
