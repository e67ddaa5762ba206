"""Each assumption about TFDS's private API, on a minimal builder. A failure here means that TFDS has changed."""

from pathlib import Path

import numpy as np
import pytest
import tensorflow_datasets as tfds

from leaf_jax.datasets.plant_seedlings_v2.plant_seedlings_v2_dataset_builder import Builder as Seedlings
from leaf_jax.datasets.tfds_internals import OfflineDatasetInfo, RefreshableBuilder, discard_download

CONFIG = tfds.download.DownloadConfig()


class IntegerRange(RefreshableBuilder):
    VERSION = tfds.core.Version("1.0.0")
    example_count = 2

    def _info(self):
        return OfflineDatasetInfo(builder=self, features=tfds.features.FeaturesDict({"value": np.int64}))

    def _split_generators(self, dl_manager):
        return {"train": self._generate_examples()}

    def _generate_examples(self):
        yield from ((value, {"value": value}) for value in range(self.example_count))


def test_the_metadata_directory_is_that_of_the_builders_module():
    assert Path(IntegerRange.pkg_dir_path) == Path(__file__).parent
    assert "Aarhus" in Seedlings.get_metadata().description


@pytest.mark.parametrize(("is_current", "expected_count"), [(True, 2), (False, 3)])
def test_refresh_regenerates_only_stale_data(is_current, expected_count):
    first, second = IntegerRange(), IntegerRange()  # both before the data exists, as in concurrent processes
    first.refresh(False, None, CONFIG)
    second.example_count = 3
    assert first.is_prepared() and not second.is_prepared()
    second.refresh(is_current, None, CONFIG)
    assert second.info.splits["train"].num_examples == expected_count


def test_load_calls_download_and_prepare_on_prepared_data(monkeypatch):
    IntegerRange().refresh(False, None, CONFIG)
    calls = []
    monkeypatch.setattr(IntegerRange, "download_and_prepare", lambda self, **options: calls.append(options))
    tfds.load("integer_range", download_and_prepare_kwargs={"download_config": CONFIG})
    assert calls == [{"download_config": CONFIG}]


def test_a_download_is_cached_until_it_is_discarded(served_archive):
    served_archive.write_bytes(b"first")
    path = IntegerRange().download_file(Seedlings.URL, None, CONFIG)
    served_archive.write_bytes(b"second")
    assert IntegerRange().download_file(Seedlings.URL, None, CONFIG).read_bytes() == b"first"
    discard_download(path)
    assert not list(path.parent.iterdir())
    assert IntegerRange().download_file(Seedlings.URL, None, CONFIG).read_bytes() == b"second"
