"""The commands of leveretctl and of the other tools.

To add one, put a `@command` function in any module of this package. Every health check imports them
all, so none may import trio or the broker, and whatever is slow to import is imported where it is used.
"""
