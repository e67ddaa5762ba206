from tests.fixtures import cures, toy_backbones  # noqa: F401
