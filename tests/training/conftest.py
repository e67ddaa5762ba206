import pytest

from tests.tiny import train_tiny, write_images


@pytest.fixture(scope="session")
def image_directory(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("images"))


@pytest.fixture(scope="session")
def trained_run(image_directory, tmp_path_factory):
    return train_tiny(image_directory, tmp_path_factory.mktemp("run"))
