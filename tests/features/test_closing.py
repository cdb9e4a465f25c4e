from pamqp.commands import Connection


def test_after_close_ok_the_client_hangs_up_first_or_is_hung_up_on(shared_node):
    with shared_node.wire() as client:
        client.call(Connection.Close(200, "bye", 0, 0), channel=0)
        assert client.is_quiet(0.05)
        assert client.rest() == b""
