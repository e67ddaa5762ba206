"""The builders' base class: it uses the library's manifest, reader and splitter, and never serves stale data."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any, ClassVar, Literal

import msgspec
import tensorflow_datasets.public_api as tfds
from filelock import FileLock
from PIL import Image

from leaf_jax.data.cache import decode_images, fingerprint_images, get_cache_directory
from leaf_jax.data.manifest import (
    MANIFEST_FILE,
    SPLITS,
    Dataset,
    ImageRecord,
    Manifest,
    Split,
    format_relative_path,
    load_manifest,
    save_manifest,
)
from leaf_jax.data.split_fractions import SplitFractions
from leaf_jax.data.splitting import assign_splits
from leaf_jax.datasets.tfds_internals import OfflineDatasetInfo, RefreshableBuilder
from leaf_jax.device.calibration import CALIBRATION_FILE
from leaf_jax.device.photo import compute_digest
from leaf_jax.errors import LeafError
from leaf_jax.storage import read_versioned, write_versioned

IMAGE_SIZE = 224
SOURCE_FILE, SOURCE_FORMAT_VERSION = "source.json", 1
PREPARATION_VERSION = 2  # increment when the same images would give other examples or splits


class SourceRecord(msgspec.Struct, frozen=True):
    """SOURCE_FILE: what the prepared data was generated from."""

    source_path: str = msgspec.field(name="source")  # a directory or an archive
    image_root: str = msgspec.field(name="root")
    content_fingerprint: str = msgspec.field(name="fingerprint")
    max_examples: int | None = msgspec.field(name="examples_per_split")
    version: int = msgspec.field(name="preparation_version", default=1)  # leaf-jax 0.1 stores none


@dataclass(eq=False)
class ImageConfig(tfds.core.BuilderConfig):
    colour: Literal["raw", "corrected", "corrected_if_calibrated"] = "corrected_if_calibrated"


class ImageBuilder(RefreshableBuilder):
    """A labelled image dataset that is prepared again whenever its images, labels or calibrations change."""

    VERSION = tfds.core.Version("1.0.0")
    RELEASE_NOTES: ClassVar = {"1.0.0": "First release."}
    LABELS: ClassVar[tuple[str, ...]]
    SPLIT_FRACTIONS: ClassVar[SplitFractions]
    HOMEPAGE: ClassVar[str]
    LICENCE: ClassVar[str]

    @abstractmethod
    def _find_source(self, manual_dir: Path, is_default: bool) -> Path | None:
        """Return the directory or archive of images in `manual_dir`, if there is one."""

    @abstractmethod
    def _build_manifest(self, source: Path) -> Manifest: ...

    def _download_source(self, download: Callable[[str], Path], manual_dir: Path) -> Path:
        """Obtain the source when `manual_dir` has none. `download` takes a URL."""
        raise LeafError(f"{manual_dir} has no images for {self.name}.\n{self.MANUAL_DOWNLOAD_INSTRUCTIONS}")

    def _get_extra_features(self) -> dict[str, tfds.features.FeatureConnector]:
        return {}

    def _get_extra_values(self, record: ImageRecord) -> dict[str, str | None]:
        return {}

    def _filter_dataset(self, dataset: Dataset) -> Dataset:
        """Exclude images after splitting, by clearing their split."""
        return dataset

    def _info(self) -> tfds.core.DatasetInfo:
        features = {
            "image": tfds.features.Image(shape=(IMAGE_SIZE, IMAGE_SIZE, 3), encoding_format="png"),
            "label": tfds.features.ClassLabel(names=self.LABELS),
            "file_name": tfds.features.Text(),
        }
        return OfflineDatasetInfo(
            builder=self,
            description=self.get_metadata().description,
            citation=self.get_metadata().citation,
            features=tfds.features.FeaturesDict(features | self._get_extra_features()),
            supervised_keys=("image", "label"),
            homepage=self.HOMEPAGE,
            license=self.LICENCE,
        )

    def download_and_prepare(
        self, *, download_dir: Any = None, download_config: tfds.download.DownloadConfig | None = None, **options: Any
    ) -> None:
        """Prepare the dataset unless the prepared data matches the source. The arguments are TFDS's."""
        config = download_config or tfds.download.DownloadConfig()
        with FileLock(get_cache_directory("tfds") / f"{compute_digest(self.data_dir.encode())}.lock"):
            source = self._resolve_source(download_dir, config)
            self._manifest = manifest = self._build_manifest(source)
            fingerprint, limit = self._compute_fingerprint(manifest), config.max_examples_per_split
            self._source_record = SourceRecord(str(source), str(manifest.root), fingerprint, limit, PREPARATION_VERSION)
            self.refresh(self._source_record == self._read_source_record(), download_dir, config, **options)

    def as_dataset(self, *args: Any, **options: Any) -> Any:
        self._check_current()
        return super().as_dataset(*args, **options)

    def as_data_source(self, *args: Any, **options: Any) -> Any:
        self._check_current()
        return super().as_data_source(*args, **options)

    def load_prepared_manifest(self) -> Manifest:
        """Load the source image and the split of each example."""
        return load_manifest(Path(self.data_dir, MANIFEST_FILE))

    def _resolve_source(self, download_dir: Any, config: tfds.download.DownloadConfig) -> Path:
        default = Path(download_dir or self.data_dir_root / "downloads", "manual")
        manual_dir = Path(config.manual_dir or default).expanduser().absolute()
        if not config.manual_dir and (stored := self._read_source_record()):
            previous = Path(stored.source_path)
            if previous.exists() and not previous.is_relative_to(default.parent.absolute()):
                return previous  # an explicit manual_dir persists
        download = partial(self.download_file, download_dir=download_dir, config=config)
        return self._find_source(manual_dir, not config.manual_dir) or self._download_source(download, manual_dir)

    def _compute_fingerprint(self, manifest: Manifest) -> str:
        return fingerprint_images(manifest, correct_colour=self.builder_config.colour != "raw")

    def _read_source_record(self) -> SourceRecord | None:
        path = Path(self.data_dir, SOURCE_FILE)
        try:
            return msgspec.convert(read_versioned(path, SOURCE_FORMAT_VERSION), SourceRecord) if path.exists() else None
        except msgspec.ValidationError as error:
            raise LeafError(f"{path} is damaged: {error}. Delete it and load the dataset again.") from error

    def _check_current(self) -> None:
        if not (stored := self._read_source_record()):
            return
        remedy = "Call download_and_prepare(), or tfds.load without download=False."
        if stored.version != PREPARATION_VERSION:
            raise LeafError(f"{self.name} was prepared by another version of leaf-jax, whose split may leak. {remedy}")
        if stored.content_fingerprint != self._compute_fingerprint(self._build_manifest(Path(stored.source_path))):
            raise LeafError(f"The images in {stored.source_path} have changed since {self.name} was prepared. {remedy}")

    def _split_generators(self, dl_manager: tfds.download.DownloadManager) -> dict[Split, Any]:
        dataset = decode_images(self._manifest, IMAGE_SIZE, correct_colour=self.builder_config.colour != "raw")
        if self.builder_config.colour == "corrected" and not dataset.calibrated:
            raise LeafError(
                f"No image in {dataset.manifest.root} has a {CALIBRATION_FILE} in a parent directory. "
                f"Create one for each camera with `leaf-jax calibrate`, or use {self.name}/raw."
            )
        dataset = self._filter_dataset(assign_splits(dataset, self.SPLIT_FRACTIONS, seed=0))
        assigned = tuple(record for record in dataset.manifest.records if record.split)
        save_manifest(Path(self.data_dir, MANIFEST_FILE), replace(dataset.manifest, records=assigned))
        write_versioned(
            Path(self.data_dir, SOURCE_FILE), msgspec.to_builtins(self._source_record), SOURCE_FORMAT_VERSION
        )
        return {
            split: self._generate_examples(dataset, split)
            for split in SPLITS
            if dataset.manifest.get_indices(split).size
        }

    def _generate_examples(self, dataset: Dataset, split: Split) -> Iterator[tuple[int, dict[str, bytes | str | None]]]:
        for key in dataset.manifest.get_indices(split).tolist():
            record, png = dataset.manifest.records[key], BytesIO()
            Image.fromarray(dataset.images[key]).save(png, "PNG", compress_level=1)
            name = format_relative_path(record.path, dataset.manifest.root)
            yield (
                key,
                {"image": png.getvalue(), "label": record.label, "file_name": name, **self._get_extra_values(record)},
            )
