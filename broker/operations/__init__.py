"""Every management operation, written once. They run in the supervisor, and take and give plain data.

To call one by name:

    operation_client.perform(path, "list_queues", {"vhost": "/"})           # from a command
    await control.ask(operations.Perform("list_queues", {"vhost": "/"}))    # from a child process
    await node.perform("list_queues", {"vhost": "/"})                       # in the supervisor

To add one, put an `@operation` function in any module of this package; all are imported at start.
Its keyword parameters are its arguments, checked against their annotations.

A refusal is an AmqpError: NotFound, PreconditionFailed (a bad value), AccessRefused, ResourceLocked,
or one of `calls.operations`'. Nothing here checks who is asking. Rows have RabbitMQ's field names. An
operation that makes or replaces something returns whether it is new, and one that removes something
raises NotFound if it was not there. A listing's `vhost=None` means all of them.
"""
