import io
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageOps

from leaf_jax.data.cache import decode_images
from leaf_jax.data.duplicates.content_hash import (
    ORIENTATIONS,
    compute_content_hash,
    find_similar_hashes,
    match_hashes,
    read_analysis_image,
)
from leaf_jax.data.duplicates.detection import find_duplicates
from leaf_jax.data.duplicates.keypoints import extract_features
from leaf_jax.data.duplicates.registration import measure_similarity
from leaf_jax.data.sources.discovery import build_manifest
from leaf_jax.data.splitting import assign_splits
from leaf_jax.data.synthetic import render_leaf

FRACTIONS = (0.7, 0.15, 0.15)
EDITS = {
    "resize": lambda image: image.resize((150, 150)),
    "stretch": lambda image: image.resize((320, 200)),
    "mirror": ImageOps.mirror,
    "quarter turn": lambda image: image.rotate(90),
    "darken": lambda image: ImageEnhance.Brightness(image).enhance(0.8),
    "trim": lambda image: image.crop((4, 3, 224, 224)),
    "crop": lambda image: image.crop((40, 10, 205, 190)),
    "rotate": lambda image: image.rotate(33, Image.Resampling.BILINEAR),
    "rotate on white": lambda image: image.rotate(-70, Image.Resampling.BILINEAR, expand=True, fillcolor="white"),
    "rotate and blur": lambda image: image.rotate(12, Image.Resampling.BILINEAR).filter(ImageFilter.GaussianBlur(1)),
    "crop, flip, rotate": lambda image: ImageOps.flip(image.crop((20, 20, 215, 215))).rotate(140),
}


def save_images(directory, images):
    for index, image in enumerate(images):
        (directory / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        image.save(directory / "ab"[index % 2] / f"{index:02}.jpg", quality=85)


def render_leaves(count):
    return [Image.fromarray(render_leaf(1, 1, seed, 224)) for seed in range(count)]


def find_near_duplicates(directory):
    manifest = decode_images(build_manifest(directory), 32).manifest
    return {frozenset(manifest.records[index].path.stem for index in pair) for pair in find_duplicates(manifest).near}


@pytest.mark.parametrize("edit", EDITS)
def test_a_duplicate_is_found_among_similar_leaves(edit, tmp_path):
    save_images(tmp_path, leaves := render_leaves(12))
    EDITS[edit](leaves[11]).save(tmp_path / "b/copy.jpg", quality=70)
    assert find_near_duplicates(tmp_path) == {frozenset(["11", "copy"])}


def test_a_wide_image_is_matched_to_its_rotated_duplicate(tmp_path):
    leaves = [Image.fromarray(render_leaf(1, 1, seed, 400)).crop((0, 90, 400, 310)) for seed in range(4)]
    save_images(tmp_path, [*leaves, leaves[0].rotate(45, Image.Resampling.BILINEAR)])
    assert find_near_duplicates(tmp_path) == {frozenset(["00", "04"])}


def test_groups_and_splits_do_not_depend_on_the_size(tmp_path):
    leaves = render_leaves(8)
    save_images(tmp_path, [leaf.rotate(angle, Image.Resampling.BILINEAR) for angle in (10, -25, 50) for leaf in leaves])
    small, large = (
        assign_splits(decode_images(build_manifest(tmp_path), size), FRACTIONS, 0).manifest for size in (32, 256)
    )
    assert small == large
    assert list(Counter(record.group for record in small.records).values()) == [3] * 8


@pytest.mark.parametrize("differs_in", ["position", "colour"])
def test_small_objects_on_one_background_are_not_duplicates(differs_in, tmp_path):
    frames = [render_leaves(1)[0] for _ in range(4)]
    for index, frame in enumerate(frames):
        left = 30 + 40 * index * (differs_in == "position")
        colour = ["white", "red", "blue", "yellow"][index * (differs_in == "colour")]
        ImageDraw.Draw(frame).ellipse((left, 90, left + 24, 120), colour)
    save_images(tmp_path, frames)
    assert find_near_duplicates(tmp_path) == set()


@pytest.mark.parametrize("shape", [(1, 1), (1, 900), (3, 2), (64, 64)])
def test_blank_and_degenerate_images_are_not_duplicates(shape, tmp_path):
    save_images(tmp_path, [Image.new("RGB", shape, (level, 90, 20)) for level in (0, 60, 120)] + render_leaves(1))
    assert find_near_duplicates(tmp_path) == set()


def test_only_new_images_are_analysed_again(tmp_path, monkeypatch):
    save_images(tmp_path, leaves := render_leaves(4))
    assert find_near_duplicates(tmp_path) == set()
    calls = []
    monkeypatch.setattr(
        "leaf_jax.data.duplicates.detection.extract_features", lambda image: calls.append(1) or extract_features(image)
    )
    leaves[0].rotate(30).save(tmp_path / "a/copy.jpg")
    for _ in range(2):
        assert find_near_duplicates(tmp_path) == {frozenset(["00", "copy"])}
    assert len(calls) == 1


def hash_images(images, directory, **save_options):
    hashes = []
    for image in images:
        image.save(directory / "image", **{"format": "PNG"} | save_options)
        hashes.append(compute_content_hash(read_analysis_image(directory / "image")))
    return np.array(hashes)


@pytest.mark.parametrize(
    ("edit", "save_options"),
    [
        (Image.Image.copy, {"format": "JPEG", "quality": 50}),
        (Image.Image.copy, {"format": "WEBP"}),
        (lambda image: image.resize((500, 500)), {"format": "JPEG"}),
        (lambda image: image.resize((128, 128)), {"format": "JPEG"}),
        *((lambda image, method=method: image.transpose(method), {}) for method in Image.Transpose),
    ],
)
def test_a_content_hash_survives_a_new_save(edit, save_options, tmp_path):
    leaves = render_leaves(12)
    matches = match_hashes(hash_images(map(edit, leaves), tmp_path, **save_options), hash_images(leaves[:8], tmp_path))
    assert matches.tolist() == [*range(8), -1, -1, -1, -1]


@pytest.mark.parametrize("method", Image.Transpose)
def test_a_hash_proposes_the_orientation_that_registers(method, tmp_path):
    images = [leaf := render_leaves(1)[0], leaf.transpose(method)]
    pairs, orientations = find_similar_hashes(hash_images(images, tmp_path))
    assert pairs.tolist() == [[0, 1], [1, 0]]
    assert measure_similarity(*map(np.array, images), orientations[0]) > 0.99
    assert measure_similarity(*map(np.array, images), ORIENTATIONS[0]) < 0.5


def test_ripening_stays_eight_runs(shared):
    dataset = decode_images(build_manifest(shared / "data/ripening"), 64)
    splits = {(record.group, record.split) for record in assign_splits(dataset, (0.8, 0.1, 0.1), 0).manifest.records}
    assert Counter(split for _, split in splits) == {"train": 6, "validation": 1, "test": 1}
    records = dataset.manifest.records
    ungrouped = replace(dataset.manifest, records=tuple(replace(record, group=None, time=None) for record in records))
    assert all(records[first].group == records[second].group for first, second in find_duplicates(ungrouped).near)


def test_real_rotated_duplicates_are_grouped_whatever_their_names(shared, tmp_path):
    sources = sorted((shared / "data/seedlings").rglob("*.jpg"))[::240]
    rotated = [Image.open(path).rotate(angle, Image.Resampling.BILINEAR) for angle in (0, 5, 45) for path in sources]
    save_images(tmp_path, rotated)
    manifest = assign_splits(decode_images(build_manifest(tmp_path), 32), FRACTIONS, 0).manifest
    assert list(Counter(record.group for record in manifest.records).values()) == [3] * len(sources)


@pytest.mark.slow
def test_avocados_have_no_duplicate_across_fruits_and_lose_no_image(shared):
    dataset = decode_images(build_manifest(shared / "data/avocados"), 96)
    assert len(find_duplicates(dataset.manifest).pairs) == 0
    manifest = assign_splits(dataset, (0.8, 0.1, 0.1), 0).manifest
    assert all(record.split for record in manifest.records)
    hashes = np.array([np.frombuffer(bytes.fromhex(record.content_hash), np.int8) for record in manifest.records])
    assert (match_hashes(hashes[manifest.get_indices("test")], hashes[manifest.get_indices("train")]) < 0).all()
    for index in manifest.get_indices("train")[::100]:
        Image.open(manifest.records[index].path).save(file := io.BytesIO(), "JPEG", quality=75)
        assert match_hashes(compute_content_hash(np.array(Image.open(file)))[None], hashes[index : index + 1]) == [0]


@pytest.mark.slow
def test_seedlings_do_not_chain(shared):
    manifest = assign_splits(decode_images(build_manifest(shared / "data/seedlings"), 224), (0.82, 0.18, 0), 0).manifest
    assert len(manifest.get_indices("train")) == pytest.approx(0.82 * 4709, abs=6)
    # Neighbouring plants were cropped from one image of their tray, so some crops overlap.
    assert max(Counter(record.group for record in manifest.records).values()) <= 12
    assert len({(record.group, record.label) for record in manifest.records}) == len(
        {record.group for record in manifest.records}
    )


def test_equal_files_are_represented_by_the_first(tmp_path):
    save_images(tmp_path, [(leaves := render_leaves(2))[0], leaves[1], leaves[0], leaves[0].rotate(20)])
    assert find_near_duplicates(tmp_path) == {frozenset(["00", "03"])}
