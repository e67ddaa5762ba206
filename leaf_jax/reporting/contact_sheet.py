"""The contact sheet of `leaf-jax check`: a self-contained page of thumbnails, for spotting wrong labels."""

import numpy as np

from leaf_jax.data.manifest import format_relative_path
from leaf_jax.device.labels import get_chinese_name
from leaf_jax.evaluation.dataset_check import DatasetCheck
from leaf_jax.reporting.page import create_template_environment

GENERATOR = "leaf-jax check"  # marks a file that may be overwritten
MAX_SECTION_IMAGES, MAX_CLUSTER_IMAGES = 24, 4
THUMBNAIL_SIZE = 112


def render_contact_sheet(check: DatasetCheck) -> str:
    """Render HTML with samples of each class in `check`, and of its label conflicts, duplicates and quality issues."""
    manifest, images = check.dataset.manifest, check.dataset.images

    def build_section(title: str, image_count: int, indices: list[int]) -> tuple[str, int, list[tuple]]:
        records = {index: manifest.records[index] for index in indices}
        tiles = [
            (format_relative_path(one.path, manifest.root), one.label, images[index]) for index, one in records.items()
        ]
        return title, image_count, tiles

    sections, targets = [], manifest.get_targets()
    for target, label in enumerate(manifest.labels):
        indices = np.flatnonzero(targets == target).tolist()
        sections.append(
            build_section(f"{label} {get_chinese_name(label) or ''}", len(indices), _sample_evenly(indices))
        )
    for title, clusters in (("Label conflicts", check.label_conflicts), ("Near duplicates", check.near_duplicates)):
        if clusters:
            indices = [index for cluster in clusters for index in cluster[:MAX_CLUSTER_IMAGES]]
            sections.append(build_section(title, sum(map(len, clusters)), indices[:MAX_SECTION_IMAGES]))
    for issue, indices in check.quality_issues.items():
        sections.append(build_section(f"Quality issue: {issue}", len(indices), _sample_evenly(indices)))
    template = create_template_environment().get_template("contact_sheet.html")
    return template.render(
        generator=GENERATOR,
        title=manifest.root.name,
        synthetic=manifest.synthetic,
        sections=sections,
        size=THUMBNAIL_SIZE,
    )


def _sample_evenly(indices: list[int]) -> list[int]:
    offsets = np.linspace(0, len(indices) - 1, min(MAX_SECTION_IMAGES, len(indices))).round()
    return [indices[int(offset)] for offset in offsets]
