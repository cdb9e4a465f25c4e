"""Connections and channels, at the worker that holds the socket. Nothing here reads a clock."""
