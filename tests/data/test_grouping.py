from collections import Counter
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np

from leaf_jax.data.grouping import find_groups
from leaf_jax.data.manifest import ImageRecord, Manifest

ROOT = Path("/p")
START = datetime(2024, 5, 1, 8)


def count_group_sizes(records, ordered=False):
    labels = tuple(sorted({record.label for record in records}))
    return list(Counter(find_groups(Manifest(ROOT, tuple(records), labels, ordered))).values())


def group_by_time(seconds, labels, ordered=False):
    times = [START + timedelta(seconds=int(offset)) for offset in seconds]
    records = [ImageRecord(ROOT / str(index), labels[index], time=time) for index, time in enumerate(times)]
    return count_group_sizes(records, ordered)


def test_bursts_stay_together_and_irregular_captures_do_not():
    assert group_by_time([0, 0, 1, 2, 20, 21, 22], "aaaaaab") == [4, 2, 1]
    assert group_by_time(np.random.default_rng(0).integers(5, 90, 200).cumsum(), "a" * 200) == [1] * 200
    minutes = np.random.default_rng(0).integers(10, 50, 200).cumsum() // 60  # as a spreadsheet saves them
    assert max(group_by_time(minutes * 60, "a" * 200)) <= 6
    assert group_by_time([16 * 3600] * 5, "aaaaa") == [1] * 5  # a date without a time of day


def test_a_time_lapse_from_two_cameras_ends_at_long_gaps():
    seconds = [day * 86400 + frame * 600 + lag for day in (0, 3) for frame in range(30) for lag in (0, 7)]
    assert group_by_time(seconds, "ab" * 60) == [60, 60]


def test_a_power_cut_does_not_end_a_cure_but_a_new_load_does():
    seconds = [hour * 3600 + frame * 600 for hour in (0, 20, 26, 30) for frame in range(12)]
    assert group_by_time(seconds, ("a" * 12 + "b" * 12) * 2, ordered=True) == [24, 24]


def test_visits_every_other_day_are_not_a_time_lapse():
    seconds = np.arange(24) * 2 * 86400 + np.random.default_rng(0).integers(0, 3 * 3600, 24)
    assert group_by_time(seconds, "ab" * 12) == [1] * 24


def test_roboflow_siblings_are_grouped_by_name_within_a_class():
    names = [
        f"{label}/{source}_jpg.rf.{sibling:032x}.jpg" for label in "ab" for source in (1, 11) for sibling in range(3)
    ]
    names.append(f"a/1_jpg-rf-{7:032x}_jpg.rf.{8:032x}.jpg")
    assert count_group_sizes([ImageRecord(ROOT / name, name[0]) for name in names]) == [4, 3, 3, 3]
