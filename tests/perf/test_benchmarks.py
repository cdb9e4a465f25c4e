"""The commands that start Leveret nodes of their own."""

import json
import os
import shutil

import psutil
import pytest

from perf import workloads
from perf.nodes import Setup, temporary_node

BRIEFLY = ("--workers", 2, "--seconds", 0.3, "--repeats", 1)


@pytest.fixture
def figures_of(perf, tmp_path):
    def run(*arguments):
        result = perf(*arguments, "--json", tmp_path / "figures.json")
        assert result.returncode == 0, result.stderr
        figures = json.loads((tmp_path / "figures.json").read_text())
        return figures.get("brokers", figures)["leveret"]

    return run


@pytest.mark.parametrize(
    "group", ["main", "untidy", "features", pytest.param("larger", marks=pytest.mark.long)]
)
def test_every_workload_passes_its_checks(figures_of, group):
    longer = ("--seconds", 4) if group == "larger" else ()  # Three nodes on a busy machine are slow to begin.
    medians = figures_of("compare", group, *BRIEFLY, *longer)["medians"]

    assert list(medians) == [workload.name for workload in workloads.GROUPS[group]]
    assert all(result["rate"] > 0 and 0 < result["p50_us"] <= result["p99_us"] for result in medians.values())


def test_nats_runs_the_plain_workloads_and_no_others(perf, tmp_path):
    if not (server := shutil.which("nats-server") or shutil.which("nats-server", path="/usr/sbin")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("nats-server is not installed")
    names = ["fanout", "large", "many-keys"]
    result = perf("compare", *names, "acked", "--nats", server, *BRIEFLY, "--json", tmp_path / "figures.json")

    assert result.returncode == 0, result.stderr
    assert list(json.loads((tmp_path / "figures.json").read_text())["brokers"]["nats"]["medians"]) == names


def test_a_backlog_is_filled_killed_restarted_and_drained(figures_of):
    found = figures_of("scale", "backlog-large", "--count", 2000, "--workers", 2)["figures"]

    values = {figure["label"].partition(": ")[2]: figure["value"] for figure in found}
    assert values["confirmed but lost"] == 0
    assert values["disk when full, MiB"] > 9


def test_scale_measures_the_rows_it_is_given(figures_of):
    found = figures_of("scale", "connections", "queues", "connect", "--count", 20, "--workers", 2)["figures"]

    assert [figure["label"] for figure in found] == [
        "20 idle connections: KiB each",
        "20 durable queues: declare and bind, s",
        "20 durable queues: KiB each",
        "Connect, declare an exclusive queue, close, ms",
    ]


def test_a_soak_samples_the_node_under_load_and_churn(figures_of):
    last = figures_of("soak", "--minutes", 0.03, "--interval", 0.3, "--rate", 400, "--workers", 2)[-1]

    assert min(last["messages"], last["cycles"], last["memory_mib"], last["descriptors"]) > 0


def test_a_hop_is_measured_with_clients_near_the_queue_and_far_from_it(perf, tmp_path):
    result = perf("hop", "--seconds", 0.2, "--repeats", 1, "--json", tmp_path / "costs.json")

    assert result.returncode == 0, result.stderr
    costs = json.loads((tmp_path / "costs.json").read_text())
    assert [cost["workload"] for cost in costs] == ["transient", "pingpong", "large"]
    assert all(cost[side]["rate"] > 0 for cost in costs for side in ("near", "far"))


def test_a_job_is_run_at_two_sizes_beside_bystanders(perf, tmp_path):
    result = perf("stalls", "requeue", "--count", 2000, "--workers", 2, "--json", tmp_path / "stalls.json")

    assert result.returncode == 0, result.stderr
    runs = json.loads((tmp_path / "stalls.json").read_text())
    assert [run["count"] for run in runs] == [200, 2000]
    for run in runs:
        assert list(run["waits"]) == ["delivery", "confirm", "declare"]
        assert all(wait["ms"] > 0 and wait["cpu_ms"] > 0 for wait in run["waits"].values())


def test_a_stopped_comparison_leaves_no_process_or_file(start_perf, tmp_path):
    process = start_perf("compare", "pingpong", "main", "--directory", tmp_path, *BRIEFLY)
    assert process.stderr.readline().startswith("leveret pingpong")
    node = psutil.Process(process.pid).children(recursive=True)
    process.terminate()
    process.wait()

    assert node
    assert all(not each.is_running() or each.status() == psutil.STATUS_ZOMBIE for each in node)
    assert not list(tmp_path.iterdir())


def test_a_directory_without_rabbitmq_is_named(perf, tmp_path):
    result = perf("compare", "--only", "rabbitmq", "--rabbitmq", tmp_path)

    assert result.returncode == 1
    assert f"no rabbitmq-server in {tmp_path}" in result.stderr


def test_counts_add_up_over_many_producers_and_consumers(perf):
    runs = {
        "-x 2 -y 3": "sent: 1,000, received: 3,000",
        "-x 2 -y 3 -u shared -q 10 -c 20 -f persistent": "sent: 1,000, received: 1,000, confirmed: 1,000",
        "-x 4 -y 2 -qp q%d -F 1 -T 2 -a": "sent: 2,000, received: 2,000",
        "-y 0 -k nowhere -f mandatory -c 1": "sent: 500, received: 0, confirmed: 500, returned: 500",
    }
    with temporary_node(Setup(("leveret",), workers=2), "leveret") as node:
        node.start()
        for flags, counts in runs.items():
            result = perf("-h", f"amqp://{node.address}", "-C", 500, *flags.split())
            assert (result.returncode, result.stderr) == (0, "")
            assert counts in result.stdout
