import pytest

from perf import compare, comparison_tables, scale, workloads
from perf.address import Address
from perf.runs import Result
from perf.totals import Histogram


def rows(text):
    return [line.split() for line in text.splitlines()]


def measured(failed=(), cpu_us=3, **rates):
    medians = {name: Result(rate, 1, 2, cpu_us, 4) for name, rate in rates.items()}
    return compare.BrokerResults(medians=medians, failures=dict.fromkeys(failed, "it hung up"))


def test_ratios_are_judged_against_each_goal():
    brokers = {
        "leveret": measured(["topic"], transient=3500, durable=1499, churn=90, paced=10, cpu_us=1),
        "baseline": measured(churn=100),
        "rabbitmq": measured(transient=100, durable=100, topic=100, paced=10),
        "nats": measured(transient=1000),
    }
    chosen = workloads.select(("transient", "durable", "topic", "churn", "paced"))
    text = comparison_tables.render(compare.Comparison("machine", 3, 3, brokers), chosen)

    assert {
        "transient rate RabbitMQ 3,500 100 35.0x ≥ 35x yes",
        "transient rate NATS 3,500 1,000 3.50x",
        "durable rate RabbitMQ 1,499 100 15.0x ≥ 15x no",
        "topic rate RabbitMQ failed 100 ≥ 70x",
        "churn rate baseline 90.0 100 0.900x ≥ 0.8x yes",
        "paced CPU RabbitMQ 1.00 3.00 0.333x ≤ 0.417x yes",
    } <= set(map(" ".join, rows(text)))


def test_scale_targets_are_fixed_or_a_share_of_rabbitmqs_figure():
    def figures(start, fill):
        return scale.BrokerFigures(
            "", [scale.Figure("start", start, at_most=1), scale.Figure("fill", fill, share=0.1)]
        )

    table = rows(scale.render({"leveret": figures(0.5, 3), "rabbitmq": figures(4, 20)}))

    assert ["start", "0.500", "4.00", "1", "yes"] in table
    assert ["fill", "3.00", "20.0", "0.1x", "RabbitMQ", "no"] in table


def test_percentiles_are_read_from_the_buckets():
    counts = [0] * 1000
    # Below 128 ns a bucket is a nanosecond; each further 64 buckets double the time.
    counts[100], counts[64 * 5], counts[64 * 15 + 32] = 50, 49, 1

    expected_us = [0.1, 0.1, 1.024, 1.5 * 1024 * 1.024]
    assert Histogram(counts).percentiles_us(0, 50, 99, 100) == pytest.approx(expected_us, rel=0.01)


@pytest.mark.parametrize(
    ("uri", "expected"),
    [
        ("amqp://", Address("localhost", 5672)),
        ("amqp://host/%2f", Address("host", 5672)),
        ("amqp://a%40b:p%3A@[::1]:1/v%2Fh", Address("::1", 1, "a@b", "p:", "v/h")),
    ],
)
def test_uris_are_decoded(uri, expected):
    assert Address.parse(uri) == expected
