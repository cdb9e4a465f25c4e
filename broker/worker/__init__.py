"""The worker process. Its coroutines run on `Scheduler`, and cannot await trio."""
