import pytest

from leaf_jax.data.manifest import load_manifest, save_manifest
from leaf_jax.data.sources.discovery import build_manifest
from leaf_jax.errors import LeafError


def test_a_class_missing_from_one_split_shifts_no_label(write_images, tmp_path):
    write_images("train/a/1.jpg", "train/b/1.jpg", "train/c/1.jpg", "test/c/1.jpg")
    manifest = build_manifest(tmp_path)
    assert manifest.get_targets()[manifest.get_indices("test")].tolist() == [2]


def test_a_saved_manifest_loads_unchanged(write_images, tmp_path):
    write_images("甲/相机/鲜烟/20240501_080000.jpg", "乙/相机/干筋/1.jpg")
    (tmp_path / ".drawn").touch()
    manifest = build_manifest(tmp_path)
    save_manifest(tmp_path / "photos.json", manifest)
    assert manifest.synthetic
    assert load_manifest(tmp_path / "photos.json") == manifest
    (tmp_path / "photos.json").write_text('{"format_version": 1, "photos": 3}')
    with pytest.raises(LeafError, match="damaged"):
        load_manifest(tmp_path / "photos.json")
