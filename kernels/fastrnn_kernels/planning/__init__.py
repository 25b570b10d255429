"""The choice among the engines and their configurations."""
