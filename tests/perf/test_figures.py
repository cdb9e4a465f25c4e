import pytest

from perf import compare, scale, workloads
from perf.address import Address
from perf.totals import Histogram


def rows(text):
    return [line.split() for line in text.splitlines()]


def measured(**rates):
    return compare.BrokerResults(
        medians={name: compare.Result(rate, 1, 2, 3, 4) for name, rate in rates.items()}
    )


def test_ratios_are_judged_against_floor_and_target():
    brokers = {
        "leveret": measured(transient=2500, acked=1000, durable=299),
        "rabbitmq": measured(transient=100, acked=100, durable=100, topic=100),
    }
    chosen = workloads.select(("transient", "acked", "durable", "topic"))
    table = rows(compare.render(compare.Comparison("machine", 3, 3, brokers), chosen))

    assert ["transient", "2,500", "100", "25.0x", "10x", "25x", "target"] in table
    assert ["acked", "1,000", "100", "10.0x", "10x", "25x", "floor"] in table
    assert ["durable", "299", "100", "2.99x", "3x", "7x", "no"] in table
    assert ["topic", "failed", "100", "10x", "35x"] in table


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
