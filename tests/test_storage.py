import pytest

from leaf_jax.storage import write_directory_atomically


def list_files(directory):
    return sorted(path.relative_to(directory).as_posix() for path in directory.rglob("*"))


def test_a_directory_appears_only_when_it_is_complete(tmp_path):
    with write_directory_atomically(tmp_path / "cache/data") as staging:
        (staging / "new").touch()
        assert not (tmp_path / "cache/data").exists()
    assert list_files(tmp_path / "cache") == ["data", "data/new"]


def test_an_existing_directory_is_replaced_only_on_success(tmp_path):
    (tmp_path / "data/old").mkdir(parents=True)
    with pytest.raises(KeyboardInterrupt), write_directory_atomically(tmp_path / "data") as staging:
        (staging / "new").touch()
        raise KeyboardInterrupt
    assert list_files(tmp_path) == ["data", "data/old"]
    (staging / "left by a killed process").mkdir(parents=True)
    with write_directory_atomically(tmp_path / "data") as staging:
        (staging / "new").touch()
    assert list_files(tmp_path) == ["data", "data/new"]
