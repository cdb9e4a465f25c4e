"""Logging in, and looking after users, vhosts, policies and connections, from the browser."""

import json

import pika
import pytest
from playwright.sync_api import expect

from tests.support.waiting import PATIENCE_S


def test_a_wrong_password_is_refused_and_a_link_survives_the_login(visitor):
    visitor.open("exchanges/%2f/amq.topic")
    visitor.log_in(password="wrong")
    expect(visitor.page.get_by_role("alert")).to_be_visible()
    visitor.log_in()
    visitor.expect_heading("amq.topic")


def test_a_session_lasts_through_a_reload_and_ends_on_logging_out(visitor):
    visitor.log_in()
    visitor.expect_heading("Overview")
    visitor.page.reload()
    visitor.expect_heading("Overview")
    visitor.press("Log out", visitor.page)
    expect(visitor.page.get_by_label("Password")).to_be_visible()
    visitor.page.reload()
    expect(visitor.page.get_by_label("Password")).to_be_visible()


def test_a_plain_user_sees_less_is_told_of_refusals_and_is_logged_out_once_deleted(visitor, api, name):
    api.put(f"users/{name}", json={"password": "pw", "tags": "management"}).raise_for_status()
    api.put(f"permissions/%2F/{name}", json={"configure": "", "write": "", "read": ""}).raise_for_status()
    api.put(f"queues/%2F/{name}", json={}).raise_for_status()
    visitor.log_in(name, "pw")
    expect(visitor.card("Message rates")).to_be_visible()
    expect(visitor.page.get_by_role("link", name="Users")).to_have_count(0)
    visitor.open(f"search?q={name}")
    visitor.follow(name)
    visitor.follow("Messages")
    expect(visitor.main.get_by_role("alert")).to_contain_text("Not allowed")

    api.delete(f"users/{name}").raise_for_status()
    expect(visitor.page.get_by_text("Your session has ended.")).to_be_visible()


def test_a_new_user_can_connect_to_a_new_vhost_and_keeps_the_password_when_edited(console, broker, api, name):
    console.open("vhosts")
    console.press("Add virtual host")
    console.fill({"Name": f"{name}/v"})
    console.submit("Add virtual host")
    console.open("users")
    console.press("Add user")
    console.fill({"Name": name, "Password": "sécret", "Once more": "sécret"})
    console.submit("Add user")
    console.press("Set permissions")
    console.dialog.get_by_label("Virtual host").select_option(f"{name}/v")
    console.submit("Save")
    console.press("Edit user")
    console.dialog.get_by_label("monitoring").check()
    console.submit("Save")

    assert api.get(f"users/{name}").json()["tags"] == ["monitoring"]
    assert broker.connect(name, "sécret", f"{name}/v").is_open
    console.press("Remove")
    console.submit("Remove")
    assert api.get(f"users/{name}/permissions").json() == []


def test_adding_a_user_never_replaces_one(console):
    console.open("users")
    console.press("Add user")
    console.fill({"Name": "guest"})
    console.press("Add user", console.dialog)
    expect(console.dialog.get_by_role("alert")).to_have_text("User “guest” already exists.")


def test_removing_one_topic_permission_leaves_the_others(console, api, name):
    api.put(f"users/{name}", json={"password": "pw", "tags": ""}).raise_for_status()
    console.open(f"users/{name}")
    for exchange in ("amq.topic", "amq.rabbitmq.trace"):
        console.press("Set topic permissions")
        console.fill({"Exchange": exchange})
        console.submit("Save")
    console.press("Remove", console.row("amq.topic"))
    console.submit("Remove")
    assert [one["exchange"] for one in api.get(f"users/{name}/topic-permissions").json()] == [
        "amq.rabbitmq.trace"
    ]


def test_a_vhost_takes_limits_and_is_deleted_only_by_its_name(console, api, name):
    api.put(f"vhosts/{name}").raise_for_status()
    console.open(f"vhosts/{name}")
    console.press("Set a limit")
    console.fill({"Value": "7"})
    console.submit("Save")
    assert api.get(f"vhost-limits/{name}").json()[0]["value"] == {"max-connections": 7}

    console.press("Delete")
    console.fill({"Type its name to confirm": "another"})
    console.press("Delete", console.dialog)
    expect(console.dialog.get_by_role("alert")).to_have_text("That is not its name.")
    console.fill({"Type its name to confirm": name})
    console.submit("Delete")
    assert api.get(f"vhosts/{name}").status_code == 404


def test_editing_a_policy_keeps_the_types_of_its_values(console, api, name):
    definition = {"max-length-bytes": 2**62 + 1, "dead-letter-exchange": "7", "message-deduplication": True}
    console.open("policies")
    console.press("Add policy")
    console.fill({"Name": name, "Pattern": f"^{name}"})
    for key, value in definition.items():
        console.add_pair("setting", key, str(value).lower())
    console.submit("Save")
    console.press("Edit", console.row(name))
    console.fill({"Priority": "3"})
    console.submit("Save")

    policy = api.get(f"policies/%2F/{name}").json()
    assert (policy["definition"], policy["priority"]) == (definition, 3)
    console.press("Delete", console.row(name))
    console.submit("Delete")
    expect(console.row(name)).to_have_count(0)


def test_closing_a_connection_tells_the_client_why(console, broker, name):
    connection = broker.connect(client_properties={"connection_name": name})
    console.open("connections")
    console.row(name).get_by_role("link").click()
    console.press("Close connection")
    console.fill({"Reason": "Wartung für heute ✓"})
    console.submit("Close connection")
    with pytest.raises(pika.exceptions.ConnectionClosedByBroker, match="Wartung für heute ✓"):
        connection.sleep(PATIENCE_S)


def test_exported_definitions_can_be_imported(console, api, name, tmp_path):
    api.put(f"queues/%2F/{name}", json={"durable": True}).raise_for_status()
    console.open("definitions")
    console.press("Export")
    with console.page.expect_download() as download:
        console.submit("Download")
    download.value.save_as(file := tmp_path / "definitions.json")
    assert name in [queue["name"] for queue in json.loads(file.read_text())["queues"]]

    api.delete(f"queues/%2F/{name}").raise_for_status()
    console.press("Import")
    console.dialog.get_by_label("File").set_input_files(file)
    console.submit("Import")
    assert api.get(f"queues/%2F/{name}").is_success
