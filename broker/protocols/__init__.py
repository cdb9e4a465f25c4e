"""Turns the bytes of each protocol into calls on a `Client`, and its answers into bytes."""
