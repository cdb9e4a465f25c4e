"""Users' regular expressions: PCRE on bytes, as in RabbitMQ, and bounded by steps."""

from broker.pcre.matching import escape, matches, prefix, problem

__all__ = ["escape", "matches", "prefix", "problem"]
