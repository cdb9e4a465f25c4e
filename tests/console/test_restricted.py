"""The console as users see it who may not see everything."""

from playwright.sync_api import expect


def test_another_users_consumer_is_shown_without_its_address(visitor, broker, api, name):
    api.put(f"users/{name}", json={"password": "p", "tags": "management"})
    api.put(f"permissions/%2F/{name}", json=dict.fromkeys(("configure", "write", "read"), ".*"))
    channel = broker.channel()
    channel.queue_declare(name)
    channel.basic_consume(name, print, consumer_tag="theirs")
    visitor.log_in(name, "p")
    visitor.expect_heading("Overview")
    visitor.open(f"queues/%2F/{name}")
    expect(visitor.row("theirs")).to_contain_text("Another user")
    expect(visitor.card("Consumers")).not_to_contain_text("127.0.0.1")


def test_a_monitor_without_permissions_sees_nodes_and_no_queue(visitor, broker, api, name):
    api.put(f"users/{name}", json={"password": "p", "tags": "monitoring"})
    broker.channel().queue_declare(name)
    visitor.log_in(name, "p")
    expect(visitor.card("Nodes")).to_contain_text(broker.name)
    visitor.open("queues")
    expect(visitor.main).to_contain_text("There are no queues.")
