"""A vhost that is protected from deletion."""

import json

from tests.support.operations import perform


def is_protected(node, name):
    return perform(node, "list_vhosts", name=name)[0]["protected_from_deletion"]


def test_commands_protect_a_vhost_and_lift_that(tenant):
    node, name, channel = tenant.node, tenant.name, tenant.channel()
    channel.queue_declare("q")
    node.ctl("enable_vhost_deletion_protection", name)
    perform(node, "put_vhost", name=name, description="Its other metadata changes.")
    refused = node.run("leveretctl", "delete_vhost", name)
    assert (refused.returncode, "protected from deletion" in refused.stderr) == (65, True)
    channel.queue_declare("q", passive=True)
    assert f"{name}\ttrue" in node.ctl("list_vhosts", "name", "protected_from_deletion")

    node.ctl("disable_vhost_deletion_protection", name)
    assert not is_protected(node, name)
    for word, expected in (("true", True), ("false", False)):
        node.ctl("update_vhost_metadata", name, f"--protected-from-deletion={word}")
        assert is_protected(node, name) is expected
    perform(node, "delete_vhost", name=name)
    assert node.run("leveretctl", "enable_vhost_deletion_protection", name).returncode == 65


def test_http_protects_a_vhost_and_lifts_that(api, vhost):
    assert api.post(f"vhosts/{vhost}/deletion/protection").status_code == 204
    assert api.read(f"vhosts/{vhost}")["metadata"]["protected_from_deletion"] is True
    assert api.delete(f"vhosts/{vhost}").status_code == 412
    assert api.delete(f"vhosts/{vhost}/deletion/protection").status_code == 204
    assert api.delete(f"vhosts/{vhost}").status_code == 204
    assert api.post(f"vhosts/{vhost}/deletion/protection").status_code == 404


def test_protection_is_imported_stored_and_exported(make_node):
    node = make_node(workers=1).start()

    def load(**metadata):
        document = {"vhosts": [{"name": "v", "metadata": metadata}]}
        perform(node, "import_definitions", documents=[json.dumps(document).encode()])

    load(protected_from_deletion=True)
    load(description="A file that is silent on it lifts nothing.")
    assert perform(node.restart(), "export_definitions")["vhosts"][1]["metadata"]["protected_from_deletion"]
    load(protected_from_deletion=False)
    assert not is_protected(node, "v")
