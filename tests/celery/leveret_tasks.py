"""The application that both the test and its Celery worker load."""

import os

from celery import Celery


def make_app(url, quorum):
    app = Celery("leveret_tasks", broker=url, backend="rpc://", set_as_current=False)
    if quorum:
        app.conf.update(
            task_default_queue_type="quorum",
            task_default_exchange="tasks",
            task_default_exchange_type="topic",  # Celery's own delay queues need it.
            broker_transport_options={"confirm_publish": True},
        )

    @app.task(name="add", shared=False)
    def add(first, second):
        return first + second

    @app.task(name="succeed_on_attempt", bind=True, shared=False)
    def succeed_on_attempt(self, attempt):
        if self.request.retries + 1 < attempt:
            raise self.retry(countdown=1)
        return self.request.retries + 1

    return app


if "TASKS_URL" in os.environ:
    app = make_app(os.environ["TASKS_URL"], os.environ["TASKS_QUORUM"] == "True")
