from tests.fixtures import cures, curing_run, toy_backbones  # noqa: F401
