from tests.cluster.conftest import etcd_binary, make_cluster  # noqa: F401
