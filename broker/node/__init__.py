"""The processes of a node, and the wiring between them."""
