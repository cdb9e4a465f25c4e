"""What the processes of a node, and its commands, ask each other. Only the shapes are here."""
