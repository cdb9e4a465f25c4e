"""Replicated queues and links between nodes, in the workers. Its coroutines run on `Scheduler`."""
