"""Parts of a node's description that the overview has too."""

from typing import Final

from broker.definitions.exchange_types import EXCHANGE_TYPES
from broker.definitions.records import DELAYED_EXCHANGE
from broker.management.api.call import Row

RATES_MODE: Final = "basic"


def offered(kind: str, *names: str) -> list[Row]:
    return [{"name": name, "description": f"{name} {kind}", "enabled": True} for name in sorted(names)]


EXCHANGES: Final = offered("exchange", *EXCHANGE_TYPES, DELAYED_EXCHANGE)


def listeners(facts: Row) -> list[Row]:
    return [
        one
        | {
            "ip_address": one["interface"].strip("[]"),
            "tls": one["protocol"].startswith(("https", "amqp/ssl", "clustering")),
        }
        for one in facts["listeners"]
    ]


def contexts(facts: Row) -> list[Row]:
    return [
        {
            "node": one["node"],
            "description": one["purpose"],
            "path": facts["path_prefix"] or "/",
            "ip": one["ip_address"],
            "port": str(one["port"]),
        }
        for one in listeners(facts)
        if one["protocol"] in ("http", "https")
    ]
