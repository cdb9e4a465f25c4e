import pika

from tests.support.traffic import declare, fill


def test_persistent_messages_are_counted_in_memory_on_disk_and_unacked(node):
    plain, lazy = declare(node, "plain"), declare(node, "lazy", queue_mode="lazy")
    channel = node.channel()
    for body, mode, timestamp in ((b"held", 2, 11), (b"first", 1, 22), (b"second", 2, 33)):
        channel.basic_publish("", plain, body, pika.BasicProperties(delivery_mode=mode, timestamp=timestamp))
    channel.basic_get(plain)
    fill(node, lazy, range(7), persistent=lambda number: number < 3)

    columns = "name messages_persistent message_bytes_persistent message_bytes_ram head_message_timestamp"
    rows = sorted(line.split("\t") for line in node.ctl("list_queues", "-s", *columns.split()).splitlines())
    assert rows == [["lazy", "3", "300", "0", ""], ["plain", "2", "10", "15", "11"]]


def test_messages_are_counted_on_their_way_to_disk_and_back(tenant):
    channel = tenant.channel()
    channel.queue_declare("plain", durable=True)
    channel.queue_declare("lazy", durable=True, arguments={"x-queue-mode": "lazy"})
    for queue in ("plain", "lazy"):
        for mode in (1, 2, 2):
            channel.basic_publish("", queue, b"m", pika.BasicProperties(delivery_mode=mode))
        for _ in range(3):
            assert channel.basic_get(queue, auto_ack=True)[2] == b"m"
    listed = tenant.node.ctl("list_queues", "-s", "-p", tenant.name, "name", "disk_writes", "disk_reads")
    assert sorted(listed.splitlines()) == ["lazy\t3\t3", "plain\t2\t0"]
