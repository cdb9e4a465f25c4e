from tests.cluster.operating import names, refusal


def etcd_ports(cluster, node):
    sockets = cluster.etcd_process(node).net_connections("tcp")
    return sorted(one.laddr.port for one in sockets if one.status == "LISTEN")


def test_nodes_that_differ_only_in_link_port_and_listener_cluster(make_cluster):
    cluster = make_cluster(0)
    first, second = nodes = [cluster.new_node(workers=1) for _ in range(2)]
    for node in nodes:
        del node.env["RABBITMQ_NODE_PORT"], node.env["RABBITMQ_NODE_IP_ADDRESS"]
        node.env["RABBITMQ_DIST_PORT"] = str(node.port + 20000)
        with node.config_file.open("a") as config:
            config.write(f"listeners.tcp.default = 127.0.0.1:{node.port}\n")
    cluster.start(*nodes)
    cluster.append(first)

    cluster.join(second)

    assert cluster.status()["etcd"]["answering"] == names(first, second)
    for node in nodes:
        assert etcd_ports(cluster, node) == [node.port + 21000, node.port + 22000]


def test_a_joiner_that_is_given_its_targets_etcd_port_is_told_the_setting(make_cluster):
    cluster = make_cluster(1, workers=1)
    joiner = cluster.new_node(f"cluster.etcd.peer_port = {cluster[0].port + 21000}", workers=1).start()

    assert "cluster.etcd.peer_port" in refusal(joiner, "join_cluster", cluster[0].name)
