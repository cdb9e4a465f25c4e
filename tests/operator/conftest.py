from tests.support.operations import tenant  # noqa: F401
