"""Tables of images: encodings, workbooks, exports of other tools, paths and group columns."""

import unicodedata
from datetime import datetime

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from leaf_jax.data.sources.column_inference import read_groups
from leaf_jax.data.sources.discovery import build_manifest
from leaf_jax.data.sources.table import Row
from leaf_jax.data.table_options import AmbiguousGroupColumnError, TableOptions, TableSummary
from leaf_jax.device.labels import canonicalize_label
from leaf_jax.errors import LeafError

IMAGE_COUNT = 16
LABEL_STUDIO = "annotation_id,annotator,choice,created_at,id,image,lead_time\n"


@pytest.fixture
def read_table(tmp_path):
    """Create empty image files, since a manifest decodes none, and read a table with the given content."""

    def read_table(content, images=("1.jpg", "2.jpg"), name="labels.csv", **options):
        for image in images:
            (tmp_path / image).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / image).touch()
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return build_manifest(tmp_path / name, TableOptions(**options))

    return read_table


@pytest.fixture
def read_columns(read_table):
    """Read a table of 16 images in two classes, with extra columns given as functions of the row index."""

    def read_columns(columns, **options):
        lines = [",".join(["path", "label", *columns])] + [
            ",".join([f"{row}.jpg", "ab"[row // 8], *(str(get_value(row)) for get_value in columns.values())])
            for row in range(IMAGE_COUNT)
        ]
        return read_table("\n".join(lines), [f"{row}.jpg" for row in range(IMAGE_COUNT)], **options)

    return read_columns


def get_labels(manifest):
    return {record.path.relative_to(manifest.root).as_posix(): record.label for record in manifest.records}


def count_groups(manifest):
    return len({record.group for record in manifest.records} - {None})


@pytest.mark.parametrize("note", ["", "38–40℃"])
@pytest.mark.parametrize(
    ("first", "second", "encoding"),
    [
        ("鲜烟", "变黄", "gbk"),
        ("干片", "干筋", "gbk"),
        ("绿", "黄", "gbk"),
        ("青枯病", "黑胫病", "gbk"),
        ("正常", "𠮷叶", "gb18030"),
        ("綠色", "鮮煙", "big5"),
        ("鲜烟", "mûr", "utf-16"),
        ("鲜烟", "mûr", "utf-8"),
    ],
)
def test_encoding_is_detected_from_repeated_labels(first, second, encoding, note, read_table):
    images = [f"{row}.jpg" for row in range(12)]
    rows = [f"{image},{(first, second)[row // 6]},{note * (row == 0)}\n" for row, image in enumerate(images)]
    manifest = read_table(("path,label,note\n" + "".join(rows)).encode(encoding), images)
    assert set(manifest.labels) == {canonicalize_label(first), canonicalize_label(second)}


@pytest.mark.parametrize(("label", "encoding"), [("зрелый", "cp1251"), ("變黃", "big5")])
def test_encoding_option_overrides_detection(label, encoding, read_table):
    content = f"path,label\n1.jpg,{label}\n".encode(encoding)
    manifest = read_table(content, encoding=encoding)
    assert (manifest.labels, manifest.table.encoding) == ((label,), encoding)
    with pytest.raises(LeafError, match="is not utf-8 text"):
        read_table(content, encoding="utf-8")
    with pytest.raises(LeafError, match="Unknown --encoding 'klingon'"):
        read_table(content, encoding="klingon")


def test_workbook_with_merged_cells_and_several_sheets(write_images, tmp_path):
    write_images(*(f"{index}.jpg" for index in range(1, 5)))
    workbook, time = openpyxl.Workbook(), datetime(2024, 7, 3, 9, 14, 5)
    workbook.active.append(["Notes on the trial"])
    for name, first in (("train", 1), ("test", 3), ("draft", 1)):
        sheet = workbook.create_sheet(name)
        for row in (["Field trial"], ["文件名", "类别", "株号", "时间"], [f"{first}.jpg\n", first, 10 + first, time]):
            sheet.append(row)
        sheet.append([f"{first + 1}.jpg", None, None, time])
        for cells in ("A1:D1", "B3:B4", "C3:C4"):
            sheet.merge_cells(cells)
    workbook["train"].append(["5.jpg", 2, 12, time])
    workbook["test"].append(["6.jpg", 2, 14, time])
    workbook["draft"].sheet_state = "hidden"
    workbook.save(tmp_path / "labels.xlsx")
    with pytest.raises(LeafError, match="sheet 'train', row 5"):
        build_manifest(tmp_path / "labels.xlsx")
    write_images("5.jpg", "6.jpg")
    manifest = build_manifest(tmp_path / "labels.xlsx")
    assert [(record.label, record.group, record.split) for record in manifest.records] == [
        *[("1", "11", "train")] * 2,
        *[("3", "13", "test")] * 2,
        ("2", "12", "train"),
        ("2", "14", "test"),
    ]
    assert {record.time for record in manifest.records} == {time}
    assert manifest.table == TableSummary(
        {"path": "文件名", "label": "类别", "time": "时间", "group": "株号"}, (), None
    )


def test_damaged_workbook_is_named(read_table):
    with pytest.raises(LeafError, match=r"labels\.xlsx is not a readable workbook"):
        read_table("path,label\n", name="labels.xlsx")


@pytest.mark.parametrize(
    ("content", "images"),
    [
        ("image_id,label\n1.jpg,a\n2.jpg,b\n", ["1.jpg", "2.jpg"]),
        ("image_id,label\n1.jpg,a\n2.jpg,b\n", ["train_images/1.jpg", "train_images/2.jpg", "test_images/1.jpg"]),
        ("id,species\n1,a\n2,b\n", ["images/1.jpg", "images/2.png"]),
        ("id,label,date\n1,a,2024-07-03\n2,b,2024-07-03\n", ["1.jpg", "2.jpg"]),
        ("id_code,diagnosis\nx.1,a\nx.2,b\n", ["x.1.JPG", "x.2.JPG"]),
        ("id,picture,labels\n2,1.jpg,a\n1,2.jpg,b\n", ["1.jpg", "2.jpg"]),
        ("image_id,a,b\nTrain_0,1,0\nTrain_1,0,1\n", ["images/Train_0.jpg", "images/Train_1.jpg"]),
        (f"{LABEL_STUDIO}1,1,a,,1,/data/upload/7/0a1b2c3d-1.jpg,2\n2,1,b,,2,/data/upload/7/ffffffff-2.jpg,2\n"
         "3,1,,,3,/data/upload/7/00000000-3.jpg,2\n4,2,a,,1,/data/upload/7/0a1b2c3d-1.jpg,2\n",
         ["0a1b2c3d-1.jpg", "originals/2.jpg"]),
        (LABEL_STUDIO.replace("choice", "ripeness") + "1,1,a,,1,/data/local-files/?d=set/%E5%8F%B6/1.jpg,2\n"
         "2,1,b,,2,s3://bucket/set/b/1.jpg,2\n", ["叶/1.jpg", "b/1.jpg"]),
        ("path,label\nD:\\trial\\north\\1.jpg,a\nD:\\trial\\south\\1.jpg,b\n", ["north/1.jpg", "south/1.jpg"]),
        ("path,label\nimg_1.jpg,a\nimg_2.jpg,b\n", ["IMG_1.JPG", "IMG_2.JPG"]),
    ],
)  # fmt: skip
def test_exported_tables(content, images, read_table):
    assert get_labels(read_table(content, images, name="train.csv")) == {images[0]: "a", images[1]: "b"}


@pytest.mark.parametrize(("disk_form", "table_form"), [("NFD", "NFC"), ("NFC", "NFD")])
def test_paths_are_compared_after_normalization(disk_form, table_form, read_table):
    image = unicodedata.normalize(disk_form, "été/récolte.jpg")
    content = unicodedata.normalize(table_form, "path,label\nété/récolte.jpg,a\n1.jpg,b\n")
    assert get_labels(read_table(content, [image, "1.jpg"])) == {image: "a", "1.jpg": "b"}


@pytest.mark.parametrize("wrapper", [".", "export"])
def test_roboflow_export_keeps_its_splits(wrapper, write_images, tmp_path):
    for split in ("train", "valid", "test"):
        directory = write_images(*(f"{wrapper}/{split}/{index}.jpg" for index in range(3))).parent
        (directory / "_classes.csv").write_text(
            "filename, Unlabeled, plant, state\n0.jpg, 0, 1, 0\n1.jpg, 0, 0, 1\n2.jpg, 1, 0, 0\n"
        )
    (tmp_path / "README.roboflow.txt").write_text("Exported on 2024-07-03\n")
    assert [(record.label, record.split) for record in build_manifest(tmp_path).records] == [
        (label, split) for split in ("test", "train", "validation") for label in ("plant", "state")
    ]


def test_kaggle_directory_uses_its_table(read_table, tmp_path):
    (tmp_path / "sample_submission.csv").write_text("image_id,label\n3.jpg,0\n")
    images = ["train_images/1.jpg", "train_images/2.jpg", "test_images/3.jpg"]
    expected = read_table("image_id,label\n1.jpg,0\n2.jpg,1\n", images, name="train.csv")
    assert build_manifest(tmp_path) == expected


def test_class_indices_beside_class_directories_do_not_conflict(read_table, tmp_path):
    read_table("image_id,label\n1.jpg,0\n2.jpg,1\n", ["green/1.jpg", "yellow/2.jpg"])
    assert build_manifest(tmp_path).labels == ("green", "yellow")


def test_options_name_the_columns_and_the_root(read_table, tmp_path):
    manifest = read_table(
        "path,Scan,label,Verdict,Who,When\nx,1,x,a,p1,2024-07-03 08:00\nx,2,x,b,p1,2024-07-03 09:00\n",
        ["old/1.jpg", "new/1.jpg", "new/2.jpg"],
        root=tmp_path / "new",
        path_column="scan",
        label_column="Verdict",
        group_column="Who",
        time_column="When",
    )
    assert get_labels(manifest) == {"1.jpg": "a", "2.jpg": "b"}
    assert [(record.group, record.time.hour) for record in manifest.records] == [("p1", 8), ("p1", 9)]
    used = {"path": "Scan", "label": "Verdict", "group": "Who", "time": "When"}
    assert manifest.table == TableSummary(used, ("path", "label"), "utf-8")


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("file_name,annotation\n1.jpg,a\n", {}, "no label column among 'file_name', 'annotation'. Pass --label-column"),
        ("scan;label\n1;a\n", {}, "no path column among 'scan', 'label'. Pass --path-column"),
        ("path,species,disease\n1.jpg,a,b\n", {}, "no label column"),
        ("path,label\n1.jpg,a\n", {"group_column": "plant"}, "no column 'plant' among 'path', 'label'"),
        ("path,label\n1.jpg,a\n", {"root": "missing"}, "is not a directory"),
        ("filename,a,b\n1.jpg,1,0\n2.jpg,1,1\n", {}, "line 3 has several labels: 'a', 'b'"),
        (LABEL_STUDIO + '1,1,"{""choices"": [""a"", ""b""]}",,1,1.jpg,2\n', {}, "line 2 has several labels"),
        ("path,label\n3.jpg,a\n", {}, "line 2: '3.jpg' matches 2 files"),
        ("path,label\n1.jpg,a\neast/2.jpg,b\n", {}, "1 listed image.* do not exist"),
        ("path,label\neast/3.jpg,a\n", {}, "1 listed image.* do not exist"),
    ],
)
def test_table_errors_name_the_cause(content, options, message, read_table):
    with pytest.raises(LeafError, match=message):
        read_table(content, ["1.jpg", "2.jpg", "north/3.jpg", "south/3.jpg"], **options)


def test_column_options_are_not_ignored_for_class_directories(write_images, tmp_path):
    write_images("a/1.jpg", "b/1.jpg")
    assert build_manifest(tmp_path, TableOptions(group_column="none")).table is None
    with pytest.raises(LeafError, match="have no columns"):
        build_manifest(tmp_path, TableOptions(group_column="plant"))


@pytest.mark.parametrize("name", ["plant_no", "Plant No.", "fruit_id", "TreeID", "株号", "植株编号", "果实ID"])
@pytest.mark.parametrize("is_merged", [False, True])
def test_known_id_column_is_the_group(name, is_merged, read_columns):
    manifest = read_columns(
        {name: lambda row: "" if is_merged and row % 2 else row // 2, "leaf_no": lambda row: row % 2}
    )
    assert (count_groups(manifest), manifest.table.used["group"], manifest.table.ignored) == (8, name, ("leaf_no",))
    assert all(record.group == str(int(record.path.stem) // 2) for record in manifest.records)


def test_outermost_id_column_is_the_group(read_columns):
    assert count_groups(read_columns({"leaf_id": lambda row: row // 2, "plant_no": lambda row: row // 4})) == 4


@pytest.mark.parametrize(
    ("name", "get_value"),
    [
        ("plot", lambda row: "ABCD"[row % 4]),
        ("vine_id", lambda row: row % 8),
        ("小区", lambda row: row % 4),
        ("盆号", lambda row: row % 8),
        ("id", lambda row: row // 2),
        ("Pflanze", lambda row: row // 2),
        ("Pflanze", lambda row: row % 4 + row // 8 * 4),
        ("Pflanze", lambda row: "" if row % 2 else row),
        ("origin", lambda row: f"T10_{row % 8:03}"),
        ("来源", lambda row: f"第{row % 8}棵"),
        ("bush", lambda row: ["ash", "elm", "fir", "oak"][row // 4]),
    ],
)
def test_unknown_repeating_id_needs_the_option(name, get_value, read_columns):
    with pytest.raises(AmbiguousGroupColumnError, match=f"'{name}'.*--group-column"):
        read_columns({name: get_value})
    assert count_groups(read_columns({name: get_value}, group_column="none")) == 0
    expected = len({get_value(row) for row in range(IMAGE_COUNT)} - {""})
    assert count_groups(read_columns({name: get_value}, group_column=name)) == expected


@pytest.mark.parametrize(
    ("name", "get_value"),
    [
        ("id", lambda row: row),
        ("plant_no", lambda row: row),
        ("project_id", lambda row: 7),
        ("target_id", lambda row: row // 8),
        ("notes", lambda row: ["wet", "", "torn", ""][row % 4]),
        ("annotator_id", lambda row: row // 4),
        ("标注人", lambda row: f"user{row % 3}"),
        ("width", lambda row: 640 * (1 + row // 4)),
        ("score", lambda row: row // 2),
        ("leaf_area", lambda row: row // 2),
        ("variety", lambda row: f"K{326 + row % 2}"),
        ("fruit", lambda row: ["apple", "pear"][row % 2]),
        ("序号", lambda row: row % 8),
        ("brix", lambda row: row * 7 % 5),
        ("nitrogen", lambda row: row // 2 + 0.5),
        ("harvested", lambda row: f"2024-07-0{1 + row // 4}"),
        ("blurred", lambda row: row % 2),
    ],
)
def test_ordinary_column_is_ignored(name, get_value, read_columns):
    manifest = read_columns({name: get_value})
    assert (count_groups(manifest), manifest.table.ignored) == (0, (name,))


def test_id_that_crosses_the_group_column_needs_the_option(read_columns):
    columns = {"run": lambda row: row // 8, "plant_no": lambda row: row % 8}
    with pytest.raises(AmbiguousGroupColumnError, match="'run', 'plant_no'"):
        read_columns(columns)
    assert count_groups(read_columns(columns, group_column="none")) == 0
    assert count_groups(read_columns(columns | {"plant_no": lambda row: row // 2})) == 2


def read_group_cells(cells):
    return read_groups([Row(f"line {index}", {"group": cell}) for index, cell in enumerate(cells, 2)])


@given(st.lists(st.integers(2, 6), min_size=1, max_size=20))
def test_merged_group_cells_are_filled(sizes):
    expected = [f"p{group}" for group, size in enumerate(sizes) for _ in range(size)]
    assert read_group_cells([name * (expected.index(name) == row) for row, name in enumerate(expected)]) == expected


def test_blank_group_beside_repeated_groups_means_no_group():
    cells = ["p1", "p1", "", "", "p2", "p2", ""]
    assert read_group_cells(cells) == cells
    with pytest.raises(AmbiguousGroupColumnError, match="line 5 has no group"):
        read_group_cells(["p1", "p1", "p2", ""])


def test_a_table_beside_class_directories_gives_their_groups(write_images, tmp_path):
    write_images(*(names := [f"{'ab'[index // 4]}/{index}.jpg" for index in range(8)]))
    rows = [f"{name},{name[0]},P{index // 2}" for index, name in enumerate(names)]
    (tmp_path / "labels.csv").write_text("\n".join(["path,label,plant_no", *rows]))
    assert [record.group for record in build_manifest(tmp_path).records] == [f"P{index // 2}" for index in range(8)]
    assert not any(record.group for record in build_manifest(tmp_path, TableOptions(group_column="none")).records)
