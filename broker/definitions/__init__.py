"""What is declared on a node, the rules for changing it, and where it is kept."""
