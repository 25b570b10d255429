"""One step of a cell as a graph of ATen operators: recording it, cutting it up, and running parts of it in torch."""
