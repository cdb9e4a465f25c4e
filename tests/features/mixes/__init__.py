"""Random mixes of features on a real node, and an account of where each message went."""
