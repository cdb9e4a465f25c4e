"""Random mixes of features, with tiny buffers: no message is lost, doubled or stuck.

All 200 seeds:  make test-long ARGS="-n 4 tests/features/test_mixes.py"
One of them:    make test-long ARGS="'tests/features/test_mixes.py::test_many_mixes[17]'"

A seed fixes the queues and the steps. The timing is the machine's, so a failure may need a few tries.
"""

import contextlib

import pytest

pytest.register_assert_rewrite("tests.features.mixes")

from tests.features.mixes.mix import Mix  # noqa: E402


def check(seed, make_node):
    with contextlib.closing(Mix(seed, make_node)) as mix:
        try:
            mix.run()
        finally:
            print(mix.describe())


@pytest.mark.parametrize("seed", range(6))
def test_a_mix(seed, make_node):
    check(seed, make_node)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(200))
def test_many_mixes(seed, make_node):
    check(seed, make_node)
