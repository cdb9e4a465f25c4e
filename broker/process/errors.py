"""What ends a node. The text is the one line that the operator sees."""


class StartError(Exception):
    pass


class CrashLoop(Exception):
    pass
