"""The description of a GPU, and the choice among the engines' configurations."""
