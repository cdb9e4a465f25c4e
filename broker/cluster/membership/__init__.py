"""How a node joins its cluster, stays in it and leaves it."""
