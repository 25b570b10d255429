"""The built-in models, with a file for each family. A creator's docstring is its line in `bench list`."""
