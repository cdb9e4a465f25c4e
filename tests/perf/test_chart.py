from xml.etree import ElementTree

from perf import chart
from perf.compare import BrokerResults, Comparison
from perf.runs import Result


def test_the_chart_shows_each_ratio_and_whether_its_goal_is_reached():
    def rates(**by_name):
        return BrokerResults(medians={name: Result(rate, 0, 0, 0, 0) for name, rate in by_name.items()})

    brokers = {
        "leveret": rates(transient=400, chatty=20, topic=1),
        "rabbitmq": rates(transient=10, chatty=10),
    }
    drawing = ElementTree.fromstring(chart.draw(Comparison("", 1, 1, brokers)))

    assert [part.text for part in drawing if part.text][-4:] == ["transient", "40.0x", "chatty", "2.00x"]
    bars = [part.get("stroke") for part in drawing if part.get("stroke-width") == "14"]
    assert bars == [chart.REACHED, chart.MISSED]
