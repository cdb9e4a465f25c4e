"""Users' regular expressions: PCRE on bytes, as in RabbitMQ, and bounded by steps."""

from broker.pcre.matching import escape, matches, problem

__all__ = ["escape", "matches", "problem"]
