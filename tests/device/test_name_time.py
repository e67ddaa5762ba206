"""Capture times in file names, and their precedence after EXIF."""

from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags

from leaf_jax.device.capture_time import parse_timestamp, read_capture_times

TIME_FORMATS = [
    "%Y-%m-%d_%H-%M-%S", "IMG_%Y%m%d_%H%M%S", "PXL_%Y%m%d_%H%M%S123", "10.0.0.64_01_%Y%m%d%H%M%S456_TIMING",
    "cam2-%Y-%m-%dT%H:%M:%S", "Photo %Y-%m-%d at %I.%M.%S %p", "%Y年%m月%d日%H时%M分%S秒", "%Y%m%d-%H%M%S_002",
]  # fmt: skip


@given(st.datetimes(datetime(2001, 1, 1), datetime(2099, 1, 1)), st.sampled_from(TIME_FORMATS))
def test_times_in_names(time, time_format):
    assert parse_timestamp(time.strftime(time_format)) == time.replace(microsecond=0)


@pytest.mark.parametrize(
    "name", ["IMG_0042", "20240501", "2024-05-01_12", "IMG-20240501-WA0012", "20241301_120000", "20000101_000100"]
)
def test_names_without_a_time(name):
    assert parse_timestamp(name) is None


def test_exif_comes_before_the_name_unless_the_clock_was_never_set(write_blank_images):
    def read_time(name, exif_time=None):
        tags = exif_time and {ExifTags.IFD.Exif: {ExifTags.Base.DateTimeOriginal: exif_time}}
        path = write_blank_images(name, tags=tags)
        return read_capture_times([path])[path]

    assert read_time("2024-05-01_08-30.jpg", "2023:07:02 09:10:11") == datetime(2023, 7, 2, 9, 10, 11)
    for unset in ("0000:00:00 00:00:00", "1970:01:01 00:05:00"):
        assert read_time("2024-05-01_08-30.jpg", unset) == datetime(2024, 5, 1, 8, 30)
    assert read_time("2024-05-01/08-30-05.png") == datetime(2024, 5, 1, 8, 30, 5)
    assert read_time("2024-05-01/0012.png") is None
