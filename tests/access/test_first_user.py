"""Who can log in to a blank node, and what a start does with the definitions that it is given."""

import contextlib
import json

import pytest
from pika.exceptions import ProbableAuthenticationError

from broker.amqp.errors import AccessRefused
from tests.support.operations import perform
from tests.support.wire import Wire

ADMIN = {"name": "admin", "password": "first", "tags": ["administrator"]}


def refuses(node, user, password):
    with pytest.raises(ProbableAuthenticationError):
        node.connect(user, password)
    return True


def failed_start(node):
    assert node.launch().process.wait() != 0
    return node.output


def test_the_default_user_and_password_come_from_files(make_node, tmp_path):
    (tmp_path / "user").write_text("admin\n")
    (tmp_path / "pass").write_bytes("\ufeffs3cret #ü\r\n".encode())
    env = {f"RABBITMQ_DEFAULT_{name.upper()}_FILE": str(tmp_path / name) for name in ("user", "pass")}
    node = make_node(workers=1, env=env).start()
    assert node.connect("admin", "s3cret #ü").is_open
    assert refuses(node, "admin", "guest") and refuses(node, "guest", "guest")
    assert "s3cret" not in node.log + node.output + node.ctl("environment")


def test_another_user_than_guest_gets_no_password_by_default(make_node):
    node = make_node(workers=1, env={"RABBITMQ_DEFAULT_USER": "admin"}).start()
    assert refuses(node, "admin", "guest") and refuses(node, "admin", "")
    assert all("User 'admin' has no password" in text for text in (node.log, node.output))
    node.ctl("change_password", "admin", "chosen")
    assert node.restart().connect("admin", "chosen").is_open
    assert "password" not in node.output


def test_a_default_user_who_was_given_guests_password_is_pointed_out(make_node):
    node = make_node(workers=1, config="default_user = admin\ndefault_pass = guest").start()
    node.config_file.write_text("workers = 1\ndefault_user = admin\n")
    assert "User 'admin' has the password 'guest'" in node.restart().output


def test_a_node_with_no_users_says_so(make_node, tmp_path):
    (tmp_path / "d.json").write_text(json.dumps({"vhosts": [{"name": "/"}]}))
    node = make_node(workers=1, config=f"load_definitions = {tmp_path}/d.json").start()
    assert all("has no users, so nobody can log in" in text for text in (node.log, node.output))


def test_unchanged_definitions_can_be_skipped(make_node, tmp_path):
    def password_after_restart(**changes):
        (tmp_path / "d.json").write_text(json.dumps({"users": [ADMIN | changes]}))
        node.restart() if node.process else node.start()
        for password in ("first", "second", "by hand"):
            with contextlib.suppress(AccessRefused):
                return perform(node, "authenticate_user", name="admin", password=password) and password

    config = f"load_definitions = {tmp_path}/d.json\ndefinitions.skip_if_unchanged = true"
    node = make_node(workers=1, config=config)
    assert password_after_restart() == "first"
    perform(node, "put_user", name="admin", password="by hand")
    assert password_after_restart() == "by hand"
    assert password_after_restart(password="second") == "second"


def test_a_node_that_lost_its_data_can_be_kept_from_starting_blank(make_node):
    node = make_node(workers=1, config="prevent_startup_if_node_was_reset = true").start().restart()
    node.ctl("stop_app")
    node.ctl("reset")
    assert "prevent_startup_if_node_was_reset" in node.run("leveretctl", "start_app").stderr
    node.stop()
    assert "node_initialized.marker" in failed_start(node)
    (node.data_dir / "node_initialized.marker").unlink()
    assert node.start().connect().is_open


def test_anonymous_logs_in_only_the_user_and_password_that_are_configured(make_node, shared_node):
    with Wire(shared_node.port) as wire:
        assert wire.start().mechanisms == "PLAIN AMQPLAIN"
    node = make_node(workers=1, config="anonymous_login_user = kiosk\nanonymous_login_pass = open").start()
    perform(node, "put_user", name="kiosk", password="open")
    perform(node, "set_permissions", vhost="/", user="kiosk", configure="", write="", read="")
    node.wire(mechanism="ANONYMOUS", response="")
    assert [row["user"] for row in perform(node, "list_connections")] == ["kiosk"]
    perform(node, "put_user", name="kiosk", password="changed")
    with Wire(node.port) as wire:
        wire.start("ANONYMOUS", "")
        assert wire.expect("Connection.Close").reply_code == 403


def test_a_start_shows_the_message_of_the_day_and_stores_the_clusters_tags(make_node, tmp_path):
    (tmp_path / "motd").write_text("Ring 555\nbefore a restart\n")
    node = make_node(workers=1, config=f"motd_file = {tmp_path}/motd\ncluster_tags.site = Deal").start()
    assert "Ring 555\nbefore a restart" in node.output
    assert '{"site":"Deal"}' in node.ctl("list_global_parameters").replace(" ", "")
