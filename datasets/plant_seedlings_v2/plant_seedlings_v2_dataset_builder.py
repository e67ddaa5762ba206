"""plant_seedlings_v2: twelve species of seedling, the maturity paper's public benchmark."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import ClassVar
from zipfile import is_zipfile

import tensorflow_datasets.public_api as tfds
from requests import RequestException

from leaf_jax.data.manifest import Dataset, ImageRecord, Manifest
from leaf_jax.data.split_fractions import TASK_FRACTIONS
from leaf_jax.datasets.archive import extract_archive, open_zip
from leaf_jax.datasets.builder import ImageBuilder, ImageConfig
from leaf_jax.datasets.tfds_internals import discard_download
from leaf_jax.device.photo import find_images, is_skipped_directory
from leaf_jax.errors import LeafError

SPECIES = (
    "Black-grass", "Charlock", "Cleavers", "Common Chickweed", "Common Wheat", "Fat Hen", "Loose Silky-bent", "Maize",
    "Scentless Mayweed", "Shepherd’s Purse", "Small-flowered Cranesbill", "Sugar Beet",
)  # fmt: skip


def _normalize_name(name: str) -> str:
    """Keep only the letters: distributions of the archive differ in case, spacing and the apostrophe's encoding."""
    return re.sub("[^a-z]", "", unicodedata.normalize("NFC", name).lower())


SPECIES_BY_KEY = {_normalize_name(species): species for species in SPECIES}


def _find_species_directories(root: Path) -> list[Path]:
    """Find the largest set of sibling species directories, the outermost if several: Kaggle's archive nests a copy."""
    by_parent: dict[Path, list[Path]] = {}
    for pattern in ("*/", "*/*/", "*/*/*/"):
        for directory in sorted(root.glob(pattern)):
            hidden = any(map(is_skipped_directory, directory.relative_to(root).parts))
            if _normalize_name(directory.name) in SPECIES_BY_KEY and not hidden:
                by_parent.setdefault(directory.parent, []).append(directory)
    largest = max(by_parent.values(), key=len, default=[])
    return largest if len(largest) > 1 else []  # another dataset may have a directory named maize


def _contains_species(archive: Path) -> bool:
    with open_zip(archive) as opened:
        directories = {_normalize_name(PurePosixPath(name).parent.name) for name in opened.namelist()}
    return len(directories & SPECIES_BY_KEY.keys()) > 1


class Builder(ImageBuilder):
    BUILDER_CONFIGS: ClassVar = [ImageConfig(name="nonsegmented", description="The images, with their background.")]
    LABELS = SPECIES
    SPLIT_FRACTIONS = TASK_FRACTIONS["seedlings"]
    HOMEPAGE = "https://arxiv.org/abs/1711.05458"
    LICENCE = "CC BY-SA 4.0. Giselsson, Dyrmann, Jørgensen, Jensen and Midtiby (2017)."
    URL = "https://vision.eng.au.dk/?download=/data/WeedData/NonsegmentedV2.zip"
    MANUAL_DOWNLOAD_INSTRUCTIONS = """\
Put NonsegmentedV2.zip, or the zip of Kaggle's vbookshelf/v2-plant-seedlings-dataset, in manual_dir.
The extracted directory, with one subdirectory for each species, also works."""

    def _find_source(self, manual_dir: Path, is_default: bool) -> Path | None:
        if directories := _find_species_directories(manual_dir):
            return directories[0].parent
        archives = [manual_dir] if manual_dir.is_file() else sorted(manual_dir.glob("*.zip"))
        # Try valid archives first, so that another dataset's incomplete download raises no error.
        return next(filter(_contains_species, sorted(archives, key=is_zipfile, reverse=True)), None)

    def _download_source(self, download: Callable[[str], Path], manual_dir: Path) -> Path:
        remedy = f"{manual_dir} has no copy either.\n{self.MANUAL_DOWNLOAD_INSTRUCTIONS}"
        try:
            archive = download(self.URL)
        except (RequestException, tfds.download.DownloadError) as error:
            raise LeafError(f"{self.URL} cannot be downloaded ({type(error).__name__}), and {remedy}") from error
        if not is_zipfile(archive):
            discard_download(archive)
            raise LeafError(f"{self.URL} did not send a zip, and {remedy}")
        return archive

    def _build_manifest(self, source: Path) -> Manifest:
        directories = _find_species_directories(extract_archive(source) if source.is_file() else source)
        if not directories:
            raise LeafError(f"{source} has no species directories.\n{self.MANUAL_DOWNLOAD_INSTRUCTIONS}")
        records = [
            ImageRecord(path, SPECIES_BY_KEY[_normalize_name(d.name)]) for d in directories for path in find_images(d)
        ]
        present = {record.label for record in records}
        return Manifest(
            directories[0].parent, tuple(records), tuple(species for species in SPECIES if species in present)
        )

    def _filter_dataset(self, dataset: Dataset) -> Dataset:
        """Keep only the first of each set of byte-identical files."""
        first = {record.digest: record for record in reversed(dataset.manifest.records) if record.split}
        records = tuple(r if first.get(r.digest) is r else replace(r, split=None) for r in dataset.manifest.records)
        return replace(dataset, manifest=replace(dataset.manifest, records=records))
