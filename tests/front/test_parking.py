from functools import partial

from broker.amqp.errors import NotFound
from broker.bounds import BOUNDS
from broker.scheduling import Future


def wait_on(parking, channel, errors):
    async def handler():
        await answer

    answer = Future()
    parking.run(channel, handler(), errors.append)
    return answer


def test_calls_behind_a_waiting_handler_are_made_in_order_and_before_a_close(worker, ann):
    parking, made = ann.client.parking, []
    answer = wait_on(parking, 1, made)
    for name in "ab":
        parking.park(1, partial(made.append, name))
    parking.once_idle(partial(made.append, "close"))
    assert (list(parking.channels), made) == ([1], [])
    answer.fail(error := NotFound("gone"))
    worker.turn()
    assert made == [error, "a", "b", "close"]


def test_a_client_is_not_read_while_too_much_is_parked(worker, ann):
    parking = ann.client.parking
    answer = wait_on(parking, 1, [])
    parking.park_publish(1, lambda: True, BOUNDS.parked_size, is_large=True)
    assert ann.paused
    answer.resolve(None)
    worker.turn()
    assert (ann.paused, parking.size, worker.front.parked_size) == (False, 0, 0)
