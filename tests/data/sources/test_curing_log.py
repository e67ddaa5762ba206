"""Curing logs: finding them, workbooks, split date and time columns, and cameras' directories."""

import shutil
from collections import Counter
from datetime import datetime, time, timedelta

import openpyxl
import pytest

from leaf_jax.data.sources.discovery import build_manifest
from leaf_jax.data.table_options import TableOptions
from leaf_jax.errors import LeafError
from leaf_jax.storage import write_csv

STARTS = {"cure_1": datetime(2024, 7, 3), "cure_2": datetime(2024, 7, 13)}
CHANGES = {"fresh": timedelta(0), "yellowing": timedelta(hours=15)}
ENTRIES = [(run, state, start + offset) for run, start in STARTS.items() for state, offset in CHANGES.items()]
LOG = "run,state,start\nr1,fresh,2024-05-02 08:00\nr1,变黄,2024-05-03 08:00\nr1,end,2024-05-05 08:00\n"
EXPECTED = {(run, state): count for run in STARTS for state, count in (("fresh", 6), ("yellowing", 4))}


def create_frames(root, pattern="%Y%m%d_%H%M%S.jpg", cameras=("left", "right")):
    """Five empty frames per run and camera, 6 hours apart."""
    for run, start in STARTS.items():
        for path in (root / run / c / f"{start + timedelta(hours=6 * n):{pattern}}" for c in cameras for n in range(5)):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()


def write_log(path, header="run,state,start", row="{0},{1},{2:%Y-%m-%d %H:%M}", entries=ENTRIES):
    path.write_text("\n".join([header, *(row.format(*entry) for entry in entries)]), "utf-8")


def write_workbook(path, sheets):
    workbook = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save(path)


def count_labels(source, **options):
    return Counter((record.group, record.label) for record in build_manifest(source, TableOptions(**options)).records)


@pytest.fixture
def barn(tmp_path):
    create_frames(tmp_path)
    return tmp_path


@pytest.mark.parametrize("name", ["烘烤记录.csv", "Curing log 2024.txt", "log.tsv"])
def test_log_under_another_name(name, barn):
    write_log(barn / name)
    (barn / "sensors.csv").write_text("time,dry bulb\n2024-07-03 08:00,38\n")
    assert count_labels(barn) == count_labels(barn / name) == EXPECTED
    assert build_manifest(barn).table.used == {"run": "run", "state": "state", "start": "start"}


@pytest.mark.parametrize(
    "names",
    [("cure_1/记录.csv", "cure_2/记录.csv"), ("cure_1/log.csv", "cure_2/notes.csv"), ("cure_1.csv", "cure_2.csv")],
)
def test_one_log_per_run(names, barn):
    for name, entries in zip(names, (ENTRIES[:2], ENTRIES[2:]), strict=True):
        write_log(barn / name, "state,start", "{1},{2}", entries)
    assert count_labels(barn) == EXPECTED


@pytest.mark.parametrize("name", ["log.xlsx", "记录.xlsx"])
@pytest.mark.parametrize(
    "sheets",
    [
        {"legend": [("state", "meaning"), ("fresh", "green")], "log": [("run", "state", "start"), *ENTRIES]},
        {run: [("state", "start"), *(entry[1:] for entry in ENTRIES if entry[0] == run)] for run in STARTS},
        {"log": [("run", "state", "date", "at"), *((run, state, t.date(), t.time()) for run, state, t in ENTRIES)]},
    ],
)
def test_log_in_a_workbook(name, sheets, barn):
    write_workbook(barn / name, sheets)
    (barn / f"~${name}").write_bytes(b"\x05owner")
    assert count_labels(barn) == EXPECTED


def test_csv_log_is_preferred_to_the_workbook_it_was_saved_from(barn):
    write_log(barn / "log.csv")
    write_workbook(barn / "log.xlsx", {"log": [("run", "state", "start"), *ENTRIES[:1]]})
    assert count_labels(barn) == EXPECTED


def test_log_outside_the_root_with_named_columns(barn, tmp_path_factory):
    path = tmp_path_factory.mktemp("logs") / "barn.csv"
    write_log(path, "load,look,since")
    assert count_labels(path, root=barn, group_column="load", label_column="look", time_column="since") == EXPECTED


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("烤次,状态,日期,时刻", "{0},{1},{2:%Y-%m-%d},{2:%H:%M}"),
        ("run,state,start,time", "{0},{1},{2:%Y/%m/%d},{2:%I:%M %p}"),
        ("run,state,day,time", "{0},{1},{2:%Y-%m-%d} 00:00:00,{2:%H:%M:%S}"),
        ("run,state,date,clock,duration", "{0},{1},{2:%d.%m.%Y},{2:%Hh%M},15:00"),
        ("炉号,stage,start", "{0},{1},{2}"),
    ],
)
def test_columns_under_unlisted_names(header, row, barn):
    write_log(barn / "log.csv", header, row)
    assert count_labels(barn) == EXPECTED


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("run,state,date", "{0},{1},{2:%Y-%m-%d}"),
        ("run,state,start", "{0},{1},{2:%Y-%m-%d}"),
        ("run,state,date,hour", "{0},{1},{2:%Y-%m-%d},{2:%H}"),
        ("run,state,date,a,b", "{0},{1},{2:%Y-%m-%d},{2:%H:%M},23:00"),
    ],
)
def test_date_without_a_time_names_the_row(header, row, barn):
    write_log(barn / "log.csv", header, row, ENTRIES[::2])
    with pytest.raises(LeafError, match="line 2: 2024-07-03 has no time of day"):
        build_manifest(barn)


def test_dates_suffice_for_daily_frames(write_images, tmp_path):
    write_images(*(f"r1/2024-05-0{day}_08-00.jpg" for day in (1, 2, 3)))
    (tmp_path / "log.csv").write_text("run,state,start\nr1,fresh,2024-05-01\nr1,yellowing,2024-05-03\n")
    assert [(record.label, record.time.time()) for record in build_manifest(tmp_path).records] == [
        (label, time(8)) for label in ("fresh", "fresh", "yellowing")
    ]


def test_unknown_run_names_the_row(barn):
    write_log(barn / "log.csv", entries=[*ENTRIES[:3], ("cure_2b", *ENTRIES[3][1:])])
    with pytest.raises(LeafError, match="line 5: run 'cure_2b' has no directory"):
        build_manifest(barn)


@pytest.mark.parametrize("cameras", [("left", "right"), ("a", "b")])
@pytest.mark.parametrize(
    ("name", "header", "row", "message"),
    [
        ("barn.csv", "load,look,since", "{0},{1},{2}", r"barn\.csv: no state column among 'load', 'look', 'since'"),
        ("barn.csv", "load,look,since", "{0},{2.hour},{2}", r"look like cameras.*barn\.csv"),
        ("barn.csv", "state,start", "{2.hour},{2}", r"barn\.csv looks like a curing log"),
        ("barn.xlsx", "not a workbook", "", r"look like cameras.*barn\.xlsx"),
    ],
)
def test_unreadable_log_never_makes_cameras_classes(cameras, name, header, row, message, tmp_path):
    create_frames(tmp_path, cameras=cameras)
    write_log(tmp_path / name, header, row)
    with pytest.raises(LeafError, match=message):
        build_manifest(tmp_path)


def test_missing_log_never_makes_cameras_classes(barn):
    with pytest.raises(LeafError, match="'left', 'right' look like cameras"):
        build_manifest(barn)


def test_log_under_another_name_is_found_beside_untimed_frames(tmp_path):
    create_frames(tmp_path, "IMG_%d%H.jpg")
    write_log(tmp_path / "barn.csv")
    with pytest.raises(LeafError, match="have no time"):
        build_manifest(tmp_path)


def test_log_may_name_a_reference_image(barn):
    write_log(barn / "log.csv", "run,state,start,photo", "{0},{1},{2},20240703_000000.jpg")
    assert count_labels(barn / "log.csv") == EXPECTED


def test_two_logs_of_one_run_are_both_named(barn):
    write_log(barn / "new.csv")
    write_log(barn / "old.csv")
    with pytest.raises(LeafError, match=r"new\.csv and .*old\.csv both log run 'cure_1'"):
        build_manifest(barn)
    assert count_labels(barn / "new.csv") == EXPECTED


def test_state_directories_are_kept_beside_another_table(write_images, tmp_path):
    write_images("cure_1/fresh/20240703_200000.jpg", "cure_1/yellowing/20240704_080000.jpg")
    write_log(tmp_path / "controller.csv")
    assert count_labels(tmp_path) == {("cure_1", "fresh"): 1, ("cure_1", "yellowing"): 1}


@pytest.mark.parametrize(
    ("pattern", "channel"),
    [
        ("%Y-%m-%d/pic_001/%H.%M.%S[R][0@0][0].jpg", "/pic_001"),
        ("%Y-%m-%d/pic_001/%H/%H.%M.%S[M][0@0][0].jpg", "/pic_001"),
        ("%Y-%m-%d/001/jpg/%H/%M/%S[R][0@0][0].jpg", "/001"),
        ("%Y/%m/%d/Barn_00_%Y%m%d%H%M%S.jpg", ""),
    ],
)
def test_date_directories_are_not_cameras(pattern, channel, tmp_path):
    create_frames(tmp_path, pattern)
    write_log(tmp_path / "log.csv")
    assert count_labels(tmp_path) == EXPECTED
    assert {record.camera for record in build_manifest(tmp_path).records} == {f"left{channel}", f"right{channel}"}


@pytest.mark.parametrize(
    ("frames", "log_file", "log", "camera"),
    [
        ("r1", "log.csv", LOG, None),
        ("r1/left/2024-05-01", "Log.CSV", LOG.replace("r1,变", ",变"), "left"),
        ("r1/left", "r1/log.csv", LOG.replace("run,", "").replace("r1,", ""), "left"),
        ("left", "log.csv", LOG, "left"),
        ("r1", "log.csv", "run,state,start,end\nr1,fresh,2024-05-02 08:00,2024-05-03 08:00\n"
         "r1,yellowing,2024-05-03 08:00,2024-05-05 08:00\n", None),
    ],
)  # fmt: skip
def test_a_log_labels_the_frames_inside_a_cure(frames, log_file, log, camera, write_images, tmp_path):
    write_images(*(f"{frames}/2024-05-0{day}_08-00.jpg" for day in range(1, 7)), f"{frames}/card.jpg")
    (tmp_path / log_file).write_text(log, "utf-8")
    manifest = build_manifest(tmp_path)
    assert [(p.time.day, p.label) for p in manifest.records] == [(2, "fresh"), (3, "yellowing"), (4, "yellowing")]
    assert {(p.group, p.camera) for p in manifest.records} == {("r1", camera)}
    assert manifest.ordered


@pytest.mark.parametrize(
    ("log", "message"),
    [
        (LOG.replace("05-03", "05-01"), "line 3: the log runs backwards"),
        (LOG.replace("fresh", "dry flake"), "line 3: the log runs backwards, from 'dry_flake'"),
        (LOG.replace("2024", "2025"), "misses its frames"),
        (LOG.replace("2024", "2023").rpartition("r1,end")[0], "misses its frames"),
        (LOG.replace(" 08:00", "T08:00Z"), "UTC"),
        (LOG.replace("r1", "r2").rpartition("r2,end")[0] + "r3,fresh,2024-05-02 09:00", "No directory"),
    ],
)
def test_an_inconsistent_log_is_refused(log, message, write_images, tmp_path):
    write_images(*(f"r1/2024-05-0{day}_08-00.jpg" for day in range(1, 7)))
    (tmp_path / "log.csv").write_text(log, "utf-8")
    with pytest.raises(LeafError, match=message):
        build_manifest(tmp_path)


def test_ripening_gets_the_same_labels_from_a_log(shared, tmp_path):
    from_directories, starts = build_manifest(shared / "data/ripening"), {}
    for record in from_directories.records:
        (tmp_path / record.group).mkdir(exist_ok=True)
        shutil.copy(record.path, tmp_path / record.group)
        starts.setdefault((record.group, record.label), record.time)
    write_csv(tmp_path / "log.csv", ["run", "state", "start"], [(*key, time) for key, time in starts.items()])
    logged = build_manifest(tmp_path)
    assert (logged.labels, logged.ordered) == (from_directories.labels, True)
    assert [(p.group, p.time, p.label) for p in logged.records] == [
        (p.group, p.time, p.label) for p in from_directories.records
    ]
