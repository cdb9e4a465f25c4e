"""How a call to etcd fails."""


class EtcdError(Exception):
    pass


class Unavailable(EtcdError):
    """No member with a majority answered in time. A write that ends so may still take effect."""


class Refused(EtcdError):
    """etcd answered, and changed nothing."""


class Compacted(Refused):
    """The revision that was asked for is no longer kept."""


class Full(Refused):
    """The database has reached its quota."""


class Foreign(Unavailable):
    """The etcd that answered does not hold this node's cluster. Nothing was sent to it."""


class Superseded(Foreign):
    """It holds a later generation of the cluster, so no other member is worth waiting for."""


class WentBack(Foreign):
    """It holds this node's cluster, but not every change that this node has seen."""
