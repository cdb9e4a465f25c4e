"""What an import says of a file, and how a large one shares the node."""

import contextlib
import json
import threading

import psutil
import pytest

from broker.amqp.errors import NotFound, PreconditionFailed, ResourceError
from broker.definitions import documents, import_plan
from tests.support.operations import perform

MANY = 3 * import_plan.WHOLE_ENTRIES_MAX
RIGHTS = {"configure": ".*", "write": ".*", "read": ".*"}


def binding(source, destination, **fields):
    return {"source": source, "destination": destination, "destination_type": "queue", **fields}


def estate(vhost):
    """With the faults of FAULTS, and much that depends on the faulty."""
    here = {"vhost": vhost}
    return {
        "queus": [],
        "users": [{"name": f"{vhost}-ann", "password_hash": "?"}],
        "permissions": [
            {"user": f"{vhost}-ann", **here, **RIGHTS, "read": "("},
            {"user": "nobody", **here, **RIGHTS},
        ],
        "exchanges": [{"name": "x", "type": "topik", **here}, {"durable": "perhaps", **here}],
        "queues": [
            {"name": "q", "arguments": {"x-expires": 0, "x-overflow": "drop"}, **here},
            {"name": "good", **here},
            {"name": "a", "vhost": "nowhere"},
            {"name": "b\n", "vhost": "nowhere", "arguments": {"x-max-length": -1}},
        ],
        "bindings": [
            binding("x", "q", **here),
            binding("y", "r", **here),
            binding("y", "r", routing_key="k", **here),
        ],
        "policies": [{"name": "p", "pattern": "[", "definition": {"max-lenght": 1, "expires": "1"}, **here}],
    }


FAULTS = [
    "there is no section 'queus'; did you mean 'queues'?",
    "is not base64",
    "'(' is not a usable regular expression",
    "permissions[1] 'nobody': user 'nobody' not found",
    "exchanges[0] 'x': unknown exchange type 'topik'",
    "exchanges[1]: `name` is missing",
    "exchanges[1]: `type` is missing",
    "exchanges[1]: `durable`: Expected `bool`",
    "queues[0] 'q': invalid arg 'x-expires'",
    "queues[0] 'q': invalid arg 'x-overflow'",
    "queues[2] 'a': vhost 'nowhere' not found",
    r"queues[3] 'b\n': invalid arg 'x-max-length'",
    "bindings[1] 'r': no queue 'r'",
    "bindings[1] 'r': no exchange 'y'",
    "policies[0] 'p': '[' is not a usable",
    "did you mean 'max-length'?",
    "expires: expected an integer",
]


def assert_one_line_each(lines):
    assert len(lines) == len(FAULTS), lines
    for line, fault in zip(lines, FAULTS, strict=True):
        assert fault in line


def load(tenant, document, **options):
    return tenant.do("import_definitions", documents=[json.dumps(document).encode()], **options)


def many_queues(count=MANY):
    return [{"name": f"q{number}"} for number in range(count)]


@pytest.mark.parametrize("options", [[], ["--dry-run"]])
def test_the_command_names_every_problem_once(tenant, options):
    before = perform(tenant.node, "export_definitions")
    done = tenant.node.run(
        "leveretctl", "import_definitions", *options, stdin=json.dumps(estate(tenant.name))
    )
    assert done.returncode == 69
    assert_one_line_each(done.stderr.splitlines())
    assert perform(tenant.node, "export_definitions") == before


def test_http_names_every_problem_once(api, vhost):
    response = api.post("definitions", json=estate(vhost))
    assert response.status_code == 400
    assert_one_line_each(response.json()["problems"])
    assert api.read(f"queues/{vhost}") == []


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        ({"name": "app", "version": "1.0.0", "dependencies": {"amqplib": "1"}}, "these are no definitions"),
        ({}, "these are no definitions"),
        ({"queues": [], "Bindings": []}, "did you mean 'bindings'"),
        ({"queues": [], "topic-permissions": []}, "did you mean 'topic_permissions'"),
    ],
)
def test_a_file_with_no_known_section_or_a_near_miss_is_refused(api, document, cause):
    response = api.post("definitions", json=document)
    assert (response.status_code, cause in response.json()["reason"]) == (400, True)


def test_http_returns_warnings_and_204_without_any(api, vhost):
    remarks = {"//": ["A comment."], "owner": "ops"}
    queue = {"name": "q", "note": "A comment.", "arguments": None}
    quiet = {**remarks, "queues": [queue], "bindings": [binding("amq.fanout", "q", routing_key=None)]}
    assert api.post(f"definitions/{vhost}", json=quiet).status_code == 204
    noisy = {
        "shovels": [],
        "users": [{"name": "u"}],
        "queues": [{"name": name, "durabel": False} for name in "ab"],
    }
    response = api.post(f"definitions/{vhost}", json=noisy)
    assert (response.status_code, response.json()["warnings"]) == (
        200,
        [
            "the section 'shovels' is not imported",
            "the section 'users' is not imported into one vhost",
            "the field 'durabel' is ignored, in 2 of the queues; did you mean 'durable'?",
        ],
    )


@pytest.mark.parametrize(
    ("query", "status"),
    [("dry_run=true", 204), ("dry-run", 204), ("dryrun=true", 400), ("dry_run=perhaps", 400)],
)
def test_a_dry_run_over_http_changes_nothing_however_it_is_spelled(api, vhost, query, status):
    assert api.post(f"definitions/{vhost}?{query}", json={"queues": [{"name": "q"}]}).status_code == status
    assert api.read(f"queues/{vhost}") == []


@pytest.mark.parametrize("count", [1, MANY])
def test_a_dry_run_gives_the_warnings_and_drops_no_message(tenant, count):
    channel = tenant.channel()
    channel.queue_declare("q0")
    channel.basic_publish("", "q0", b"")
    policy = {"name": "p", "pattern": "", "definition": {"max-length": 0}}
    [warning] = load(tenant, {"queues": many_queues(count), "policies": [policy]}, dry_run=True)
    assert "inequivalent arg 'durable'" in warning
    assert [(row["name"], row["messages"], row["policy"]) for row in tenant.do("list_queues")] == [
        ("q0", 1, None)
    ]


def test_problems_in_a_directory_name_their_files(shared_node, tmp_path):
    (tmp_path / "a.json").write_text('{"queues": [{"name": "q"}]}')
    (tmp_path / "package.json").write_text('{"name": "app"}')
    lines = shared_node.run("leveretctl", "import_definitions", tmp_path).stderr.splitlines()
    assert [line.split(": ")[1] for line in lines] == ["package.json", "a.json"]


def test_an_unchanged_file_can_be_skipped(tenant):
    for count, made in ((1, 1), (1, 0), (2, 2)):
        load(tenant, {"queues": many_queues(count)}, skip_if_unchanged=True)
        rows = tenant.do("list_queues")
        assert len(rows) == made
        for row in rows:
            tenant.do("delete_queue", name=row["name"])


def test_http_cannot_import_its_way_round_fixed_operator_policies(own_api):
    api = own_api("management.restrictions.operator_policy_changes.disabled = true", workers=1)
    perform(
        api.node, "set_policy", vhost="/", name="cap", pattern="", definition={"max-length": 1}, operator=True
    )
    document = api.read("definitions")
    assert api.post("definitions", json=document).status_code == 204
    document["parameters"][0]["value"]["definition"]["max-length"] = 2
    assert "disallow editing of operator policies" in api.post("definitions", json=document).json()["reason"]


def test_the_last_entry_of_a_large_file_refuses_all_of_it(tenant):
    with pytest.raises(PreconditionFailed, match=r"^bindings\[0\] 'r': no queue 'r' in vhost '\w+'$"):
        load(tenant, {"queues": many_queues(), "bindings": [binding("amq.direct", "r")]})
    assert tenant.do("list_queues") == []


def test_a_flood_of_problems_is_counted(tenant):
    with pytest.raises(PreconditionFailed, match=f"\nand {MANY - import_plan.LINES_MAX} more$"):
        load(tenant, {"queues": [{}] * MANY})


def test_declares_are_served_in_the_middle_of_a_large_import_and_of_its_vhosts_deletion(tenant):
    channel, seen = tenant.node.channel(), set()

    def exists(name):
        return bool(tenant.do("list_bindings_of", end="source", name=name))

    def declare_during(work):
        (thread := threading.Thread(target=work)).start()
        while thread.is_alive():
            channel.queue_delete(channel.queue_declare("", exclusive=True).method.queue)
            with contextlib.suppress(NotFound):
                seen.add((exists("amq.direct"), exists("amq.fanout")))

    bindings = [binding("amq.topic", f"q{number}") for number in range(MANY)]
    ends = binding("amq.direct", "q0"), binding("amq.fanout", f"q{MANY - 1}")
    declare_during(lambda: load(tenant, {"queues": many_queues(), "bindings": [ends[0], *bindings, ends[1]]}))
    assert len(tenant.do("export_definitions")["bindings"]) == MANY + 2
    declare_during(lambda: perform(tenant.node, "delete_vhost", name=tenant.name))
    assert {(True, False), (False, True)} <= seen
    assert tenant.name not in [row["name"] for row in perform(tenant.node, "list_vhosts")]


def test_policies_stay_together_and_reach_full_queues_last():
    def named(vhost):
        return {"vhost": vhost, "pattern": "", "definition": {"max-length": 1}}

    document = {
        "queues": [queue | {"vhost": "new"} for queue in many_queues()],
        "bindings": [binding("amq.direct", "q0", vhost="new")],
        "policies": [{"name": str(n), **named(vhost)} for n in range(300) for vhost in ("old", "new")],
    }
    plan = import_plan.Plan([documents.read(json.dumps(document).encode())], None)
    list(plan.read())
    first, *middle, last = (
        [(item.section, item.entry.vhost) for item in step] for step in plan.steps({"old"}) if step
    )
    assert first == [("policies", "new")] * 300
    assert last == [("bindings", "new"), *[("policies", "old")] * 300]
    assert {len(step) for step in middle} == {import_plan.STEP_ENTRIES}


def test_a_large_import_that_meets_a_limit_of_the_disk_says_how_far_it_came(make_node):
    node = make_node(workers=1).start()
    document = json.dumps({"queues": many_queues()}).encode()
    supervisor = psutil.Process(node.process.pid)
    unlimited = supervisor.rlimit(psutil.RLIMIT_FSIZE)
    supervisor.rlimit(psutil.RLIMIT_FSIZE, (300_000, unlimited[1]))
    with pytest.raises(ResourceError, match=f"of {MANY} entries are imported; import again"):
        perform(node, "import_definitions", documents=[document], vhost="/")
    supervisor.rlimit(psutil.RLIMIT_FSIZE, unlimited)
    assert perform(node, "import_definitions", documents=[document], vhost="/") == []
    assert len(perform(node, "export_definitions")["queues"]) == MANY
