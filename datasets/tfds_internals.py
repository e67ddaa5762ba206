"""Every use of TFDS's private or undocumented API. tests/datasets/test_tfds_internals.py checks each assumption."""

import inspect
from dataclasses import replace
from pathlib import Path
from typing import Any

import tensorflow_datasets.public_api as tfds


class OfflineDatasetInfo(tfds.core.DatasetInfo):
    def initialize_from_bucket(self) -> None:
        """Skip the request to Google Cloud Storage, which does not host these datasets."""


class RefreshableBuilder(tfds.core.GeneratorBasedBuilder):
    """A builder that decides for itself whether its prepared data is current. TFDS checks only that it exists."""

    _is_refreshed = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # TFDS reads README.md and CITATIONS.bib from here, and infers a wrong path in an editable install.
        cls.pkg_dir_path = tfds.core.Path(inspect.getfile(cls)).parent

    def is_prepared(self) -> bool:
        """Return False before `refresh`. Otherwise `tfds.load` skips `download_and_prepare` and its `manual_dir`."""
        return self._is_refreshed and super().is_prepared()

    def refresh(
        self, is_current: bool, download_dir: Any, config: tfds.download.DownloadConfig, **options: Any
    ) -> None:
        """Run TFDS's `download_and_prepare`, and regenerate existing data unless it is current.

        Args:
            is_current: Whether the prepared data matches the source.
            download_dir: As for `download_and_prepare`.
            config: Its `download_config`.
            **options: Its other arguments.
        """
        config = replace(config, try_download_gcs=False)
        if is_current:
            self.info.read_from_directory(self.data_dir)  # another process may have prepared it since __init__
        elif config.download_mode == tfds.download.GenerateMode.REUSE_DATASET_IF_EXISTS:
            config.download_mode = tfds.download.GenerateMode.REUSE_CACHE_IF_EXISTS
        super().download_and_prepare(download_dir=download_dir, download_config=config, **options)
        self._is_refreshed = True

    def download_file(self, url: str, download_dir: Any, config: tfds.download.DownloadConfig) -> Path:
        """Download `url` to `download_dir` with the settings in `config`, outside `_split_generators`."""
        return Path(self._make_download_manager(download_dir, config).download(url))


def discard_download(path: Path) -> None:
    """Delete the download at `path` and TFDS's record of it, so that the next request downloads it again."""
    for file in (path, path.with_name(f"{path.name}.INFO")):
        file.unlink(missing_ok=True)
