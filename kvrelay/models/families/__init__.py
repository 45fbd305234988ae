"""Each model family is a function from its config to a graph."""
