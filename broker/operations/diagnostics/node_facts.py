"""What the HTTP API says of a node that is the same from one sample to the next."""

import platform
import ssl
from typing import TYPE_CHECKING, Final

from broker import PRODUCT, RABBITMQ_VERSION, VERSION, logs
from broker.calls.operations import Perform
from broker.operations.node import list_listeners
from broker.operations.table import Row, node_operation

if TYPE_CHECKING:
    from broker.node.supervisor import Supervisor

NODE_PATIENCE_S: Final = 2.0


@node_operation
async def list_node_facts(node: "Supervisor", *, own_only: bool = False) -> dict[str, Row]:
    """By node. Those that are down, late or of the first release are left out."""
    with node.while_running() as app:
        settings, environment = app.settings, app.environment
        options = {name: getattr(settings.tcp_listen_options, name) for name in ("backlog", "nodelay")}
        facts = {
            environment.node_name: {
                "versions": {
                    "product_name": settings.product_name or PRODUCT,
                    "product_version": settings.product_version or VERSION,
                    "rabbitmq_version": RABBITMQ_VERSION,
                    "erlang_version": "none",
                    "erlang_full_version": f"none (Python {platform.python_version()})",
                    "crypto_lib_version": ssl.OPENSSL_VERSION,
                },
                "files": {
                    "db_dir": str(environment.data_dir),
                    "config_files": list(map(str, node.loaded.files)),
                    "log_files": [str(logs.log_file(settings, environment) or "<stdout>")],
                },
                "auth_mechanisms": settings.auth_mechanisms,
                "path_prefix": node.loaded.settings.management.path_prefix,
                "listeners": [
                    one | {"socket_opts": options if one["protocol"].startswith("amqp") else {}}
                    for one in await list_listeners(app)
                ],
            }
        }
        if not own_only:
            call = Perform("list_node_facts", {"own_only": True})
            for theirs in (await app.mode.ask_others(call, NODE_PATIENCE_S)).values():
                facts |= theirs
        return facts
