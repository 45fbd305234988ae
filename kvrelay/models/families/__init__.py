"""Model families. Each declares its config, a function from that to a graph, and a `Family`."""
