"""On PYTHONPATH, this gives a node bugs that certain names set off."""

import sys

if any(word.endswith("leveret-server") for word in sys.orig_argv):
    from hypercorn.protocol.h11 import H11Protocol

    from broker.definitions import steps
    from broker.definitions.edit import Edit

    put, parts, handle = Edit.put, steps._parts, H11Protocol.handle

    def buggy_rule(edit, record):
        put(edit, record)  # So that there is something to undo.
        return getattr(record, "name", "") == "bug-in-rule" and 1 / 0

    def buggy_planning(catalog, amendment):
        return 1 / 0 if "bug-in-planning" in repr(amendment) else parts(catalog, amendment)

    async def buggy_http(protocol, event):
        return 1 / 0 if b"GET /bug" in getattr(event, "data", b"") else await handle(protocol, event)

    Edit.put, steps._parts, H11Protocol.handle = buggy_rule, buggy_planning, buggy_http
