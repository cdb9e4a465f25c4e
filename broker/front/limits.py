"""Who may enter a vhost, and how many connections and channels a vhost, a user and a node may have."""

from broker.access.principal import Principal
from broker.amqp.errors import NotAllowed
from broker.definitions.catalog import Catalog, VhostCatalog
from broker.front.caller import Caller


def vhost_for(catalog: Catalog, who: Principal, name: str) -> VhostCatalog:
    if not (vhost := catalog.vhosts.get(name)):
        raise NotAllowed(f"vhost {name} not found")
    if not who.may_enter(vhost):
        raise NotAllowed(f"access to vhost '{name}' refused for user '{who.name}'")
    return vhost


def _user_limit(caller: Caller, name: str) -> int:
    user = caller.context.routes.catalog.users.get(caller.principal.name)
    return user.limits.get(name, -1) if user else -1


async def require_room_for_connection(caller: Caller) -> None:
    """For a new one, which is counted already."""
    context, vhost, user = caller.context, caller.vhost.name, caller.principal.name
    # Sockets are counted at no cost, and include every connection.
    if (limit := context.settings.connection_max) is not None and context.count_sockets() > limit:
        of_node, _ = await caller.wait(context.count_open())
        if of_node > limit:
            raise NotAllowed(f"connection refused: node connection limit ({limit}) is reached")
    vhost_limit = caller.vhost.record.limits.get("max-connections", -1)
    user_limit = _user_limit(caller, "max-connections")
    if max(vhost_limit, user_limit) >= 0:
        of_vhost, of_user, _ = await caller.wait(context.count_usage(vhost, user))
        if 0 <= vhost_limit < of_vhost:
            raise NotAllowed(
                f"access to vhost '{vhost}' refused for user '{user}': "
                f"connection limit ({vhost_limit}) is reached"
            )
        if 0 <= user_limit < of_user:
            raise NotAllowed(
                f"connection refused for user '{user}': user connection limit ({user_limit}) is reached"
            )


async def require_room_for_channel(caller: Caller) -> None:
    """Likewise."""
    context, user = caller.context, caller.principal.name
    if (limit := _user_limit(caller, "max-channels")) >= 0:
        *_, channels = await caller.wait(context.count_usage(caller.vhost.name, user))
        if channels > limit:
            raise NotAllowed(
                f"number of channels opened for user '{user}' has reached "
                f"the maximum allowed user limit of ({limit})"
            )
    node_limit = context.settings.channel_max_per_node
    if node_limit is not None and (await caller.wait(context.count_open()))[1] > node_limit:
        raise NotAllowed(
            f"number of channels opened on node '{context.node_name}' has reached "
            f"the maximum allowed limit of ({node_limit})"
        )
