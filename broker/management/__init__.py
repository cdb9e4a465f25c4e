"""The management process: HTTP API, console, metrics and findings."""
