"""Queues, at the worker that owns them. Nothing here does I/O or reads a clock."""
