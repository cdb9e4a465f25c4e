"""Queues, exchanges and their messages, from the browser."""

from urllib.parse import quote

import pika
from playwright.sync_api import expect

from tests.support.waiting import eventually

MARKUP = "<img src=x onerror=alert(1)> \"'&amp; /?#%2F ü"


def ready(channel, queue):
    return channel.queue_declare(queue, passive=True).method.message_count


def test_a_message_is_published_browsed_and_replayed_with_markup_in_every_name(console, broker, name):
    work, dead = f"{name} {MARKUP}", f"{name} dead {MARKUP}"
    console.open("queues")
    console.press("Add queue")
    console.fill({"Name": dead})
    console.submit("Add queue")
    console.expect_heading(dead)
    console.follow("Queues")
    console.press("Add queue")
    console.fill({"Name": work})
    console.add_pair("argument", "x-dead-letter-exchange", "")
    console.add_pair("argument", "x-dead-letter-routing-key", dead)
    console.submit("Add queue")
    console.expect_heading(work)

    console.press("Publish")
    console.fill({"Body": f"body {MARKUP}"})
    console.add_pair("header", "<b>key</b>", MARKUP)
    console.submit("Publish")
    console.follow("Messages")
    console.main.locator("summary").click()
    expect(console.main.locator("pre")).to_have_text(f"body {MARKUP}")
    expect(console.main).to_contain_text(f"<b>key</b>: {MARKUP}")
    expect(console.main.locator("img, b")).to_have_count(0)

    channel = broker.channel()
    browsed, _, _ = channel.basic_get(work)
    assert not browsed.redelivered
    channel.basic_reject(browsed.delivery_tag, requeue=False)
    eventually(lambda: ready(channel, dead) == 1)
    console.open(f"queues/%2F/{quote(dead, safe='')}/messages")
    expect(console.main.locator("summary")).to_contain_text("rejected")
    console.press("Replay dead letters")
    console.press("Replay", console.dialog)
    expect(console.dialog).to_contain_text(f"1 to “{work}”")
    expect(console.page.locator("dialog img")).to_have_count(0)
    assert channel.basic_get(work)[2].decode() == f"body {MARKUP}"
    assert ready(channel, dead) == 0


def test_browsing_turns_pages_and_shows_binary_bodies_and_long_integers_exactly(console, broker, name):
    channel = broker.channel()
    channel.queue_declare(name)
    for number in range(20):
        channel.basic_publish("", name, f"message {number}")
    channel.basic_publish(
        "", name, b"\xff\xfe", pika.BasicProperties(headers={"id": 2**62 + 1, "x-death": 7})
    )

    console.open(f"queues/%2F/{name}/messages")
    expect(console.main).to_contain_text("1–20 of 21")
    console.press("Next")
    console.main.get_by_text("(binary)").click()
    expect(console.main.locator("pre")).to_have_text("//4=")
    expect(console.main).to_contain_text(f"id: {2**62 + 1}")


def test_taking_a_message_removes_it_and_shows_it(console, broker, name):
    channel = broker.channel()
    channel.queue_declare(name)
    for body in ("poison", "sound"):
        channel.basic_publish("", name, body)

    console.open(f"queues/%2F/{name}/messages")
    console.press("Take")
    console.press("Take", console.dialog)
    expect(console.dialog.locator("summary")).to_contain_text("poison")
    assert channel.basic_get(name)[2] == b"sound"


def test_purging_and_deleting_wait_for_a_confirmation(console, broker, api, name):
    channel = broker.channel()
    channel.queue_declare(name)
    channel.basic_publish("", name, "kept")
    console.open(f"queues/%2F/{name}")

    for act in ("Purge", "Delete"):
        console.press(act)
        console.page.keyboard.press("Enter")
        expect(console.dialog).to_have_count(0)
    assert ready(channel, name) == 1
    console.press("Purge")
    console.submit("Purge")
    assert ready(channel, name) == 0
    console.press("Delete")
    console.submit("Delete")
    console.expect_heading("Queues")
    assert api.get(f"queues/%2F/{name}").status_code == 404


def test_the_route_test_follows_a_binding_as_it_comes_and_goes(console, broker, name):
    channel = broker.channel()
    channel.queue_declare(f"{name}-queue")
    console.open("exchanges")
    console.press("Add exchange")
    console.fill({"Name": name})
    console.dialog.get_by_label("Type").select_option("topic")
    console.submit("Add exchange")
    console.press("Add binding")
    console.fill({"To": f"{name}-queue", "Routing key": "order.#"})
    console.submit("Bind")

    console.follow("Test a route")
    console.main.get_by_label("Routing key").fill("order.new")
    console.press("Test")
    expect(console.card("“order.new” would reach 1 queue")).to_contain_text(f"{name}-queue")
    assert ready(channel, f"{name}-queue") == 0

    console.follow("Summary")
    console.press("Unbind")
    console.submit("Unbind")
    console.open(f"exchanges/%2F/{name}/route?key=order.new")
    expect(console.card("“order.new” would reach no queue")).to_be_visible()


def test_a_message_that_no_queue_takes_is_not_called_published(console):
    console.open("exchanges/%2F/amq.direct")
    console.press("Publish")
    console.fill({"Routing key": "nowhere"})
    console.press("Publish", console.dialog)
    expect(console.dialog.get_by_role("alert")).to_contain_text("No queue took the message")


def test_a_refused_form_stays_open_with_the_brokers_reason(console, name):
    console.open("queues")
    console.press("Add queue")
    console.fill({"Name": name})
    console.add_pair("argument", "x-max-length", "many")
    console.press("Add queue", console.dialog)
    expect(console.dialog.get_by_role("alert")).to_have_text("The value of “x-max-length” must be a number.")

    console.fill({"Value of argument": "-1"})
    console.press("Add queue", console.dialog)
    expect(console.dialog.get_by_role("alert")).to_contain_text("invalid arg 'x-max-length'")
    expect(console.dialog.get_by_label("Name", exact=True)).to_have_value(name)


def test_a_queue_shows_its_consumers_and_the_source_of_each_setting(console, broker, api, name):
    api.put(
        f"policies/%2F/{name}", json={"pattern": name, "definition": {"max-length": 50}}
    ).raise_for_status()
    channel = broker.channel()
    channel.queue_declare(name, arguments={"x-message-ttl": 600_000})
    channel.basic_qos(prefetch_count=1)
    channel.basic_consume(name, lambda *_: None, consumer_tag="slow-one")
    for _ in range(3):
        channel.basic_publish("", name, "job")

    console.open(f"queues/%2F/{name}")
    expect(console.row("max-length").get_by_role("cell")).to_have_text(
        ["max-length", "50", f"policy {name}"], use_inner_text=True
    )
    expect(console.row("message-ttl").get_by_role("cell")).to_have_text(
        ["message-ttl", "600000 (10 min)", "argument"], use_inner_text=True
    )
    expect(console.row("slow-one")).to_contain_text("full")
    expect(console.figure("Ready")).to_have_text("2")
    expect(console.figure("Oldest message")).to_contain_text("s")
    expect(console.card("Queued messages")).to_contain_text("Ready 2")


def test_a_finding_opens_the_console_and_leads_to_its_object(console, broker, name):
    channel = broker.channel(confirms=False)
    channel.exchange_declare(name)
    finding = console.card("Needs attention").get_by_role("listitem").filter(has_text=name)

    def dropped_and_seen():
        channel.basic_publish(name, "<i>mistyped</i>", "lost")
        console.await_refresh()
        return finding.is_visible()

    eventually(dropped_and_seen)
    expect(finding).to_contain_text("<i>mistyped</i>")
    finding.get_by_role("link", name="Open exchange").click()
    console.expect_heading(name)
    expect(finding).to_be_visible()
