"""Why a membership command, or a member's start, cannot go on. The text is what the operator sees."""

from broker.amqp.errors import AmqpError


class ClusterError(AmqpError):
    """An AmqpError so that it can cross a link. Its code never reaches an AMQP client."""

    reply_code, label = 1010, "CLUSTER"


class Expelled(ClusterError):
    """etcd has answered, and this node is no part of what it holds."""

    reply_code = 1011


class NoMajority(ClusterError):
    """It may work later."""

    reply_code = 1012


class NotReady(NoMajority):
    """The node that was asked is down, or busy with its own membership."""

    reply_code = 1013


class Replaced(Expelled):
    """Another data directory has taken this node's place."""

    reply_code = 1014


class NameInUse(ClusterError):
    """A running node has the place that this one wants."""

    reply_code = 1015
