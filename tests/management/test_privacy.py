"""No endpoint shows a user the names, addresses, keys or messages of what it may not see."""

import re
from urllib.parse import quote

import pytest

from broker.management.api import routes
from tests.management.conftest import Api
from tests.support.waiting import eventually

EVERYTHING = {"configure": ".*", "write": ".*", "read": ".*"}
# What the user knows or guesses, for each name in a path. A guess of "hidden-" is not given back to it.
GUESSES = {
    "vhost": ("shared", "closed"),
    "name": ("common", "mine", "locked"),
    "exchange": ("common", "amq.default"),
    "source": ("common",),
    "destination": ("common",),
    "kind": ("q",),
    "key": ("~",),
    "user": ("viewer", "guest"),
    "component": ("vhost-limits", "operator_policy"),
    "within": ("1",),
    "unit": ("days",),
}


@pytest.fixture(scope="module")
def estate(managed_node):
    """The user `viewer` shares one vhost with `hidden-user`, and may read only its queue `mine`."""
    with Api(managed_node) as api:
        api.make("users/hidden-user", password="p", tags="")
        api.make("user-limits/hidden-user/max-channels", value=99)
        for vhost in ("shared", "closed"):
            api.make(f"vhosts/{vhost}", description="hidden-description" * (vhost == "closed"))
            api.make(f"permissions/{vhost}/hidden-user", **EVERYTHING)
            named = {"connection_name": "hidden-client"}
            channel = managed_node.connect("hidden-user", "p", vhost, client_properties=named).channel()
            channel.exchange_declare("common", "topic")
            for queue in ("common", "mine", "locked"):
                channel.queue_declare(queue, exclusive=queue == "locked")
            channel.basic_consume("mine", print, consumer_tag="tag")
            channel.basic_publish("", "common", b"hidden-body")
            channel.basic_publish("common", "hidden-key", b"hidden-body")
        channel.queue_declare("hidden-queue", durable=True, arguments={"x-queue-type": "quorum"})
        channel.queue_bind("hidden-queue", "common", "hidden-binding")
        api.make("policies/closed/hidden-policy", pattern="hidden-pattern", definition={"max-length": 1})
        ports = [row["peer_port"] for row in api.read("connections/username/hidden-user")]
        eventually(lambda: any("hidden-key" in one["summary"] for one in api.read("findings")))
        yield api, ports
        api.ask("users/bulk-delete", users=["hidden-user", "viewer"])
        for vhost in ("shared", "closed"):
            api.delete(f"vhosts/{vhost}")
        managed_node.hang_up_clients()


def every_readable_path(node):
    paths = [route.path for route in routes._ROUTES if route.method == "GET"]
    while paths:
        if name := re.search(r"\{(\w+)}", path := paths.pop()):
            guesses = GUESSES.get(name[1], ("x",)) + (quote(node.name),) * (name[1] == "name")
            paths += [path.replace(name[0], guess) for guess in guesses]
        else:
            yield path


def shown_to(tags, estate, client_of):
    api, _ = estate
    api.make("users/viewer", password="p", tags=tags)
    api.make("permissions/shared/viewer", configure="^mine$", write="^mine$", read="^mine$")
    viewer = client_of(api.node, auth=("viewer", "p"))
    answers = {path: viewer.get(path) for path in every_readable_path(api.node)}
    assert {answer.status_code for answer in answers.values()} <= {200, 400, 401, 404, 503}
    assert answers["queues/shared/mine"].json()["consumers"] == 1
    return {path: answer.text for path, answer in answers.items()}


@pytest.mark.parametrize("tags", ["management", "policymaker"])
def test_a_user_learns_nothing_of_other_users_or_vhosts(estate, client_of, tags):
    addresses = "|".join(rf"(:|peer_port.:){port}\b" for port in estate[1])
    telling = re.compile(f"hidden-|aGlkZGVu|{addresses}")
    assert {
        path: text for path, text in shown_to(tags, estate, client_of).items() if telling.search(text)
    } == {}


def test_a_monitor_sees_every_client_but_no_message_and_nothing_inside_a_closed_vhost(estate, client_of):
    told = set(re.findall(r"hidden-\w+", "".join(shown_to("monitoring", estate, client_of).values())))
    assert told - {"hidden-key"} == {"hidden-user", "hidden-client", "hidden-description"}
