"""Measures commits of the working directory's repository, each with its own code, for compare, bisect and the gate."""
