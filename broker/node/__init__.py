"""The supervisor, on trio, and the small processes that it starts."""
