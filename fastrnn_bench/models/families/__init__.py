"""The built-in models. Each file adds its models to the registry through a `Group`."""
