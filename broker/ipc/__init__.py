"""How the processes of a node talk: rings for messages, sockets for control."""
