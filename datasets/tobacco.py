"""The base class of the tobacco builders: the user's own images, or synthetic ones in the `demo` config."""

from pathlib import Path
from typing import ClassVar, Literal

from leaf_jax.data.manifest import Manifest
from leaf_jax.data.sources.discovery import build_manifest
from leaf_jax.data.synthetic import get_synthetic_directory
from leaf_jax.datasets.builder import ImageBuilder, ImageConfig
from leaf_jax.device.photo import find_images
from leaf_jax.errors import LeafError

DEMO = ImageConfig(name="demo", description="Synthetic images. Accuracy on them says nothing about real leaves.")


class TobaccoBuilder(ImageBuilder, skip_registration=True):  # type: ignore[call-arg]
    LICENCE = "The paper's images are not public. Your images keep their licence; the synthetic ones are Apache-2.0."
    SYNTHETIC_TASK: ClassVar[Literal["maturity", "curing"]]

    def _find_source(self, manual_dir: Path, is_default: bool) -> Path | None:
        if self.builder_config.name == DEMO.name:
            return get_synthetic_directory(self.SYNTHETIC_TASK)
        # Other datasets use the default manual_dir too, so only its subdirectory counts.
        directory = manual_dir / self.name if is_default or (manual_dir / self.name).is_dir() else manual_dir
        return directory if directory.is_dir() and find_images(directory) else None

    def _build_manifest(self, source: Path) -> Manifest:
        manifest = build_manifest(
            get_synthetic_directory(self.SYNTHETIC_TASK) if self.builder_config.name == DEMO.name else source
        )
        if unknown := [label for label in manifest.labels if label not in self.LABELS]:
            raise LeafError(
                f"{source} has labels that {self.name} does not: {', '.join(unknown)}. Rename them, or train "
                f"with `--data DIRECTORY`, which takes any labels.\n{self.MANUAL_DOWNLOAD_INSTRUCTIONS}"
            )
        return manifest
