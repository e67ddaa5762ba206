"""Capture times from paths and EXIF, for one file and for a set."""

import time
from datetime import datetime, timedelta
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from leaf_jax.data.sources.discovery import build_manifest
from leaf_jax.device.capture_time import read_capture_times, read_exif_time, read_path_time
from leaf_jax.errors import LeafError

ORIGINAL, DIGITIZED = ExifTags.Base.DateTimeOriginal, ExifTags.Base.DateTimeDigitized
START = datetime(2024, 7, 3, 9, 10)
CAMERA_PATHS = [
    "%Y-%m-%d/pic_001/%H.%M.%S[R][0@0][0].jpg",  # Dahua
    "%Y-%m-%d/pic_001/%H/%H.%M.%S[M][0@0][0].jpg",
    "%Y-%m-%d/001/jpg/%H/%M/%S[R][0@0][0].jpg",
    "%Y-%m-%d_001_%H.%M.%S-%H.%M.%S[R][0@0][0].jpg",
    "001_%Y%m%d%H%M%S_[R][0@0][0].jpg",
    "192.168.1.64_01_%Y%m%d%H%M%S123_TIMING.jpg",  # Hikvision
    "%Y/%m/%d/Barn 2_00_%Y%m%d%H%M%S.jpg",  # Reolink
    "%Y/%m/%d/%H%M%S.jpg",
    "%Y%m%d/left/cam1_%H-%M-%S.jpg",
]


def read_times(names):
    return list(read_capture_times(Path("missing", name) for name in names).values())


def save_image(path, tags):
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.Exif).update(tags)
    path.parent.mkdir(exist_ok=True)
    Image.new("RGB", (8, 8)).save(path, exif=exif)
    return path


@pytest.fixture
def china_time_zone():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "CST-8")
        time.tzset()
        yield
    time.tzset()


@given(st.datetimes(datetime(2001, 1, 1), datetime(2099, 1, 1)), st.sampled_from(CAMERA_PATHS))
def test_ip_camera_paths(expected, pattern):
    assert read_path_time(Path("cure_1", expected.strftime(pattern))) == expected.replace(microsecond=0)


@pytest.mark.parametrize("pattern", ["{}.jpg", "mmexport{}123.jpg", "cam2_{}123456.jpg", "front-{}.52-a1b2.jpg"])
@pytest.mark.usefixtures("china_time_zone")
def test_unix_times_are_local(pattern):
    names = [pattern.format(1719969000 + 600 * step) for step in range(3)]
    assert read_times(names) == [START + timedelta(minutes=10 * step) for step in range(3)]


@pytest.mark.parametrize(
    "names",
    [
        ["1000015157.jpg", "1719969000.jpg", "2216849948.jpg", "987080644.jpg"],
        [f"{1719969000 + step}.jpg" for step in range(5)],
        ["leaf_jpg.rf.0a1719969000bc3d4e5f60718293a4b5.jpg"],
        ["2024-07-03/green/000123.jpg", "2024-07-03/green/01_02_03.jpg"],
    ],
)
def test_ids_are_not_times(names):
    assert set(read_times(names)) == {None}


@given(
    st.sampled_from(["IMG_202407{:02}_{}.jpg", "2024-07-{:02}-{}_left.jpg", "2024-07-{:02}/{}.jpg"]),
    st.integers(4, 7),
    st.integers(0, 9000),
    st.integers(4, 150),
    st.integers(1, 3),
)
def test_counters_are_not_times(pattern, digit_count, first, daily_count, day_count):
    names = [
        pattern.format(3 + n // daily_count, f"{first + n:0{digit_count}}") for n in range(daily_count * day_count)
    ]
    assert set(read_times(names)) == {None}


@pytest.mark.parametrize(
    "numbers", [["0003", "0011", "0027"], ["104501", "104502", "104503", "104504"], ["1203", "1250", "1277", "1391"]]
)
def test_sparse_and_large_counters_are_not_times(numbers):
    assert set(read_times(f"IMG_2024070{3 + n // 2}_{counter}.jpg" for n, counter in enumerate(numbers))) == {None}


@pytest.mark.parametrize(
    ("pattern", "start", "interval", "count"),
    [
        ("%Y%m%d_%H%M", START, 60, 90),
        ("%Y%m%d_%H%M", datetime(2024, 7, 3), 600, 4),
        ("%Y%m%d_%H%M", datetime(2024, 7, 3, 0, 7), 86400, 5),
        ("IMG_%Y%m%d_%H%M%S", START, 1, 8),
        ("IMG_%Y%m%d_%H%M%S", START, 86401, 8),
        ("%Y-%m-%d/%H%M%S", datetime(2024, 7, 3), 600, 300),
    ],
)
def test_timers_and_bursts_are_not_counters(pattern, start, interval, count):
    expected = [start + timedelta(seconds=interval * step) for step in range(count)]
    assert read_times(f"{moment:{pattern}}.jpg" for moment in expected) == expected


def test_a_log_refuses_counter_names(write_blank_images, tmp_path):
    write_blank_images(*(f"r1/IMG_20240703_000{counter}.jpg" for counter in range(1, 7)))
    (tmp_path / "log.csv").write_text("run,state,start\nr1,fresh,2024-07-03 00:00\n")
    with pytest.raises(LeafError, match=r"6 frames .* have no time"):
        build_manifest(tmp_path)


@pytest.mark.parametrize(
    "tags",
    [
        {ORIGINAL: "2024:07:03 24:10:00"},
        {ORIGINAL: "0000:00:00 00:00:00", DIGITIZED: "2024:07:03 00:10:00"},
        {ORIGINAL: "    :  :     :  :  ", DIGITIZED: "2024:07:03 00:10:00"},
        {ORIGINAL: "2002:12:08 12:00:00", DIGITIZED: "2024:07:03 00:10:00"},
    ],
)
def test_exif_time_of_one_file(tags, tmp_path):
    assert read_exif_time(save_image(tmp_path / "1.jpg", tags)) == datetime(2024, 7, 3, 0, 10)


@pytest.mark.parametrize("tag", [ORIGINAL, DIGITIZED])
@pytest.mark.parametrize("has_time_in_name", [True, False])
def test_constant_exif_time_is_rejected(tag, has_time_in_name, tmp_path):
    times = [START + timedelta(hours=5 * step) for step in range(6)]
    for step, moment in enumerate(times):
        name = f"{moment:%Y%m%d_%H%M%S}" if has_time_in_name else step
        save_image(tmp_path / "ab"[step // 3] / f"IMG_{name}.jpg", {tag: "2015:01:01 00:00:00"})
    assert [record.time for record in build_manifest(tmp_path).records] == (times if has_time_in_name else [None] * 6)


def test_bursts_keep_their_exif_time(tmp_path):
    paths = [save_image(tmp_path / f"{n}.jpg", {ORIGINAL: f"2024:07:03 09:1{n // 6}:00"}) for n in range(18)]
    assert list(read_capture_times(paths).values()) == [START + timedelta(minutes=n // 6) for n in range(18)]
