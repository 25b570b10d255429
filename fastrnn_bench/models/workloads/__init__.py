"""What models compute: the seeded tensors of each workload, and its reference. No model shares this code."""
