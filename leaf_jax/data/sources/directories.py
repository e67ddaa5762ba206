"""Read labels, groups, cameras and splits from directory names."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from leaf_jax.data.manifest import ImageRecord, Manifest, Split
from leaf_jax.data.sources.label_names import TOBACCO_LABELS, build_labelled_manifest, parse_split_name, unify_spellings
from leaf_jax.device.capture_time import read_capture_times
from leaf_jax.device.labels import (
    MATURITY_LABELS,
    canonicalize_label,
    normalize_label,
    parse_stalk_position,
    strip_number_prefix,
)
from leaf_jax.errors import LeafError

logger = logging.getLogger(__name__)
Components = tuple[str, ...]  # the directory names between the root and an image
Layout = dict[Path, Components]  # by image directory

LAYOUT_ADVICE = (
    "Arrange the images as <label>/, <position>/<maturity>/ or <run>/[<camera>/]<state>/, "
    "or give a CSV of path and label instead of the directory."
)
MAX_UNLABELLED = 4  # images beside the label directories, such as a colour chart, that are skipped
CAMERA = re.compile(r"(cam|camera|相机|摄像头)(\d+|[a-d]|left|right|top|bottom)")
CONTAINER = re.compile(r"(plant|plot|run|day|batch|cure|barn)\d+|images?|photos?|jpe?g")
IMAGES_SUFFIX = re.compile(r"[ _-]?(images|imgs)$", re.IGNORECASE)  # Kaggle's train_images


def read_directory_layout(root: Path, paths: Sequence[Path]) -> Manifest:
    """Label the images `paths` by their directories beneath `root`. An ambiguous layout raises `LeafError`."""
    counts = Counter(path.parent for path in paths)
    layout = _skip_unlabelled(root, {path: path.relative_to(root).parts for path in counts}, counts)
    layout = _strip_wrapper_directory(root, layout)
    splits = {path: parse_split_name(names[0]) if len(names) > 1 else None for path, names in layout.items()}
    if any(splits.values()):
        if outside := next((path for path, split in splits.items() if not split), None):
            raise LeafError(f"{outside} is not a label directory inside train/, val/ or test/. Move or remove it.")
        layout = {path: names[1:] for path, names in layout.items()}
    elif all(parse_split_name(IMAGES_SUFFIX.sub("", names[0])) for names in layout.values()):
        raise LeafError(f"The images in {next(iter(layout))} have no labels. Use one directory per label.")
    layout = _move_label_last({path: _join_maturity_label(names) for path, names in layout.items()})
    metadata = {path: _parse_directory_metadata(path, names, splits[path]) for path, names in layout.items()}
    times = read_capture_times(path for path in paths if path.parent in metadata)
    records = [replace(metadata[path.parent], path=path, time=time) for path, time in times.items()]
    manifest = build_labelled_manifest(root, records)
    if len({(record.group, record.camera) for record in records}) == 1 and not manifest.ordered:  # a wrapper, not a run
        return replace(manifest, records=tuple(replace(record, group=None) for record in manifest.records))
    return manifest


def _skip_unlabelled(root: Path, layout: Layout, counts: Counter[Path]) -> Layout:
    if list(layout) == [root]:
        raise LeafError(f"The images in {root} have no labels. {LAYOUT_ADVICE} Timed frames can use a log.csv.")
    unlabelled = sorted(layout.keys() & {parent for path in layout for parent in path.parents})
    for path in unlabelled:
        if counts[path] > MAX_UNLABELLED:
            raise LeafError(f"{path} has both images and image directories. {LAYOUT_ADVICE}")
        logger.warning("Skipped %d unlabelled image(s) directly in %s.", counts[path], path)
    return {path: names for path, names in layout.items() if path not in unlabelled}


def _strip_wrapper_directory(root: Path, layout: Layout) -> Layout:
    """Remove the single top-level directory that unpacking an archive creates."""
    top_names = {names[0] for names in layout.values()}
    if len(top_names) > 1 or min(map(len, layout.values())) < 2 or parse_split_name(*top_names):
        return layout
    has_runs = all(len(names) > 2 and CONTAINER.fullmatch(normalize_label(names[1])) for names in layout.values())
    is_too_deep = any(len(names) > 3 or parse_split_name(names[1]) for names in layout.values())
    if top_names == {root.name} or has_runs or is_too_deep:
        return _strip_wrapper_directory(root, {path: names[1:] for path, names in layout.items()})
    return layout


def _join_maturity_label(names: Components) -> Components:
    """<position>/<maturity> is one label."""
    for start in range(len(names) - 1):
        label = canonicalize_label(" ".join(map(strip_number_prefix, names[start : start + 2])))
        if label in MATURITY_LABELS:
            return (*names[:start], label, *names[start + 2 :])
    if len(names) > 1 and parse_stalk_position(names[-2]) and canonicalize_label(names[-1]) in MATURITY_LABELS:
        return (*names[:-2], names[-1])
    return names


def _move_label_last(layout: Layout) -> Layout:
    """Reorder each directory's components so that the label is last, or raise if that is ambiguous."""
    shallow, deep = (select(layout, key=lambda path: len(layout[path])) for select in (min, max))
    if len(layout[deep]) == 1:
        return layout
    if len(layout[deep]) > 3:
        raise LeafError(f"{deep} is nested too deeply to infer the label. {LAYOUT_ADVICE}")
    if len(layout[shallow]) == 1:
        raise LeafError(f"{shallow} and {deep} follow different layouts, or a name is misspelled. {LAYOUT_ADVICE}")
    if all(len(names) == 2 and canonicalize_label(names[0]) in TOBACCO_LABELS for names in layout.values()):
        return {path: names[::-1] for path, names in layout.items()}  # <label>/<plant or run>/
    label_by_spelling, parents = unify_spellings(names[-1] for names in layout.values()), defaultdict(set)
    for names in layout.values():
        parents[label_by_spelling[names[-1]]].add(names[:-1])
    is_recurring = any(len(found) > 1 for found in parents.values()) or len(set().union(*parents.values())) == 1
    are_tobacco_labels = all(canonicalize_label(names[-1]) in TOBACCO_LABELS for names in layout.values())
    are_containers = all(CONTAINER.fullmatch(key) or CAMERA.fullmatch(key) for key in map(normalize_label, parents))
    if are_containers or not (is_recurring or are_tobacco_labels):
        raise LeafError(f"In {deep}, the label could be '{layout[deep][0]}' or '{deep.name}'. {LAYOUT_ADVICE}")
    if all(parse_stalk_position(names[0]) and len(names) == 2 for names in layout.values()):  # <position>/<any label>/
        return {
            path: names if canonicalize_label(names[1]) in TOBACCO_LABELS else ("_".join(names),)
            for path, names in layout.items()
        }
    return layout


def _parse_directory_metadata(directory: Path, names: Components, split: Split | None) -> ImageRecord:
    """A template record for a directory's images. A camera is never a group, since that would divide a cure."""
    parents: list[str | None] = [*names[:-1], None, None]
    group, camera = parents[:2]
    if group and CAMERA.fullmatch(normalize_label(group)):
        group, camera = camera, group
    return ImageRecord(directory, names[-1], group, camera, split=split)
