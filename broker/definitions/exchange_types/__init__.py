"""The types of exchange. Declaring, binding, routing and the HTTP API all read this table."""

from collections.abc import Callable
from typing import Final, NamedTuple

from broker.config.settings import Settings
from broker.definitions.exchange_types.headers import HeadersMatcher
from broker.definitions.exchange_types.matcher import Matcher
from broker.definitions.exchange_types.simple import DirectMatcher, FanoutMatcher, RandomMatcher
from broker.definitions.exchange_types.topic import TopicMatcher


class ExchangeType(NamedTuple):
    matcher: type[Matcher]
    is_enabled: Callable[[Settings], bool] = lambda _: True


EXCHANGE_TYPES: Final = {
    "direct": ExchangeType(DirectMatcher),
    "fanout": ExchangeType(FanoutMatcher),
    "topic": ExchangeType(TopicMatcher),
    "headers": ExchangeType(HeadersMatcher),
    "x-local-random": ExchangeType(RandomMatcher, lambda settings: settings.local_random_exchange_enabled),
}
