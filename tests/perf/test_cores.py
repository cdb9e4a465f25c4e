"""leveret-perf cores."""

import json


def test_each_row_is_counted_for_each_number_of_workers(perf, tmp_path):
    rows, sizes = ("idle", "lone", "declares"), ("--workers", 1, "--workers", 3)
    result = perf("cores", *rows, *sizes, "--scale", 0.02, "--repeats", 1, "--json", tmp_path / "runs.json")

    assert result.returncode == 0, result.stderr
    runs = json.loads((tmp_path / "runs.json").read_text())
    assert all(list(by_workers) == ["1", "3"] for by_workers in runs.values())
    assert runs["Idle: memory, MiB"]["1"] < runs["Idle: memory, MiB"]["3"]
    assert runs["A lone message: CPU, µs"]["3"][0] > 0
    assert runs["Declare and bind: wake-ups"]["3"][0] > 0
