import csv
from datetime import datetime

import pytest

from leaf_jax.data.sources.discovery import build_manifest
from leaf_jax.errors import LeafError
from leaf_jax.storage import write_csv

TABLE = (
    "path,label,group,time\n叶/1.jpg,下部成熟,Plant 1,2024-05-13 08:30\n叶/2.jpg,上部过熟,plant_1,2024-05-02 14:00\n"
)


@pytest.mark.parametrize(
    "content",
    [
        *(TABLE.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "gbk")),
        TABLE.replace(",", ";").replace("\n", "\r\n").encode(),
        TABLE.replace(",", "\t").replace("/", "\\").encode(),
        ("Field trial,,,\n\n" + TABLE.replace("path,label", " File Name , LABEL") + ",,,\n").encode(),
        TABLE.replace("path,label,group,time", "文件名,类别,分组,拍摄时间").encode("gbk"),
        TABLE.replace("2024-05-13", "13/05/2024").replace("2024-05-02", "02/05/2024").encode(),
        TABLE.replace("2024-05-13", "5/13/24").replace("2024-05-02 14:00", "5/2/24 2:00 PM").encode(),
        TABLE.replace("time", "date,time").replace(" 08:", ",08:").replace(" 14:", ",14:").encode(),
        TABLE.replace("2024-05-13 08:30", "45425.3541666667").encode(),
        (TABLE + TABLE).encode(),
    ],
    ids=lambda content: "",
)
def test_a_table_as_spreadsheets_save_it(content, write_images, tmp_path):
    write_images("叶/1.jpg", "叶/2.jpg")
    (tmp_path / "list.csv").write_bytes(content)
    assert [(p.path.name, p.label, p.group, p.time) for p in build_manifest(tmp_path / "list.csv").records] == [
        ("1.jpg", "lower_mature", "Plant 1", datetime(2024, 5, 13, 8, 30)),
        ("2.jpg", "upper_over_mature", "Plant 1", datetime(2024, 5, 2, 14)),
    ]


@pytest.mark.parametrize(
    ("label", "encoding"),
    [
        *((label, "cp1252") for label in ("Shepherd’s Purse", "Maïs", "mûr", "Gänsefuß", "überreif")),
        *((label, "gbk") for label in ("鲜烟", "初黄", "变黄凋萎", "下部叶欠熟", "病叶", "玉米")),
    ],
)
def test_short_files_in_excels_own_encodings(label, encoding, write_images, tmp_path):
    write_images("1.jpg", "2.jpg")
    for name, file_encoding in (("excel.csv", encoding), ("clean.csv", "utf-8")):
        (tmp_path / name).write_bytes(f"path,label\n1.jpg,{label}\n2.jpg,other\n".encode(file_encoding))
    assert build_manifest(tmp_path / "excel.csv") == build_manifest(tmp_path / "clean.csv")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1.jpg,a\n", "no header row"),
        ("path,label\n", "no rows"),
        ("path,label\n1.jpg,\n", "line 2 has no label"),
        ("path,label\n1.jpg,a,b\n", "line 2 has more cells"),
        ('path,label\n1.jpg,"a\n2.jpg,b\n', "unclosed quote"),
        ("path,label\n1.jpg,a\n1.jpg,b\n", "line 3 and .*line 2 disagree"),
        ("path,label\n8.jpg,a\n9.jpg,a\n", r"(?s)2 listed image.*8\.jpg.*9\.jpg"),
        ("path,label,split\n1.jpg,a,train\n2.jpg,a,\n", "Write train, val or test"),
    ],
)
def test_malformed_tables_are_refused(text, message, write_images, tmp_path):
    write_images("1.jpg", "2.jpg")
    (tmp_path / "list.csv").write_text(text)
    with pytest.raises(LeafError, match=message):
        build_manifest(tmp_path / "list.csv")


def test_written_text_is_not_a_formula(tmp_path):
    write_csv(tmp_path / "out.csv", ["=a", "b"], [["@SUM(1)", -1.5], ["鲜烟", "-2+3"]])
    assert (tmp_path / "out.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    rows = csv.reader((tmp_path / "out.csv").read_text("utf-8-sig").splitlines())
    assert list(rows) == [["'=a", "b"], ["'@SUM(1)", "-1.5"], ["鲜烟", "'-2+3"]]
