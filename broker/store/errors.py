class StoreRefused(Exception):
    """The directory holds data that this version must not touch."""
