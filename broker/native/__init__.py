"""One Python wrapper for each C module in native/. No pointer leaves this package."""
