"""How many channels a connection, a user and a node may have open."""

from broker.amqp.errors import NotAllowed
from broker.front.channel import Channel


def require_room_on_connection(opened: int, channel_max: int) -> None:
    if opened >= channel_max:
        raise NotAllowed(
            f"number of channels opened ({opened}) has reached the negotiated channel_max ({channel_max})"
        )


async def require_room_on_node(channel: Channel) -> None:
    """For a new channel, which is counted already."""
    context = channel.context
    user = context.routes.catalog.users.get(channel.user)
    if user and (limit := user.limits.get("max-channels", -1)) >= 0:
        *_, channels = await channel.wait(context.count_usage(channel.vhost.name, channel.user))
        if channels > limit:
            raise NotAllowed(
                f"number of channels opened for user '{channel.user}' has reached "
                f"the maximum allowed user limit of ({limit})"
            )
    node_limit = context.settings.channel_max_per_node
    if node_limit is not None and (await channel.wait(context.count_open()))[1] > node_limit:
        raise NotAllowed(
            f"number of channels opened on node '{context.node_name}' has reached "
            f"the maximum allowed limit of ({node_limit})"
        )
