"""The report of a small trained run."""

import base64
import csv
import shutil
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
from PIL import ExifTags, Image

from leaf_jax.evaluation.predictions import load_predictions
from leaf_jax.reporting.report import write_report
from leaf_jax.runs.directory import load_run, read_metrics, update_metrics
from tests.fixtures import save_image, train_scored_run

MARKUP_LABEL = "<img src=x onerror=alert(1)>"
FILE_RECORD = {"accuracy": 0.9, "agreement": 1.0, "largest_difference": 1e-6, "latency_ms": 3.0, "withheld": None}
EXPORT = {
    "files": {
        "model.onnx": FILE_RECORD | {"bytes": 800_000},
        "model.int8.onnx": dict.fromkeys(FILE_RECORD) | {"bytes": None, "withheld": "too far off"},
        "model.tflite": FILE_RECORD | {"bytes": 800_000},
        "model.fp16.tflite": FILE_RECORD | {"bytes": 400_000},
        "model.int8.tflite": FILE_RECORD | {"bytes": 200_000, "agreement": 0.975},
    }
}


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.text, self.tags, self.links = "", set(), []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name.endswith(("src", "href"))]

    def handle_data(self, data):
        self.text += data


def test_a_curing_run_is_scored_and_reported(curing_run, tmp_path):
    run = load_run(shutil.copytree(curing_run.folder, tmp_path / "run"))
    metrics = read_metrics(run.folder)
    with (run.folder / "predictions.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    for split in ("validation", "test"):
        correct = [row["label"] == row["predicted"] for row in rows if row["side"] == split]
        assert (len(correct), np.mean(correct)) == (metrics[split]["count"], metrics[split]["accuracy"])
        assert load_predictions(run.folder, run.index, split).compute_scores() == metrics[split]
    update_metrics(run.folder, export=EXPORT)
    (run.folder / "probabilities.npz").unlink()  # the report rescores the run
    page = ParsedPage(write_report(replace(run, index=replace(run.index, synthetic=True))))
    expected = [
        "are synthetic",
        "only 1 group",
        "Adjacent states",
        "Timelines",
        "withheld: too far off",
        '"seed": 0',
    ]
    assert [text for text in expected if text not in page.text] == []
    assert f"Test accuracy{metrics['test']['accuracy']:.1%}" in page.text
    assert "File to deploymodel.fp16.tflite" in page.text

    names = {"accuracy", "loss", "learning_rate", "confusion", "precision_recall", "reliability", "timeline_1"}
    figures = run.folder / "figures"
    assert {path.name for path in figures.iterdir()} == {f"{name}.{end}" for name in names for end in ("pdf", "png")}
    assert all(path.read_bytes().startswith(b"%PDF") for path in figures.glob("*.pdf"))
    with Image.open(figures / "accuracy.png") as png:
        assert png.size == (1080, 780)


def test_a_report_with_no_test_split_escapes_labels_and_omits_exif(tmp_path):
    exif, lines = Image.Exif(), ["path,label"]
    exif.get_ifd(ExifTags.IFD.GPSInfo)[ExifTags.GPS.GPSMapDatum] = "secret field"
    for index in range(30):
        save_image(tmp_path / f"{index}.jpg", (60 * (index % 3), 120, 60), index, exif=exif)
        lines.append(f"{index}.jpg,{[MARKUP_LABEL, '病叶', '_{{7*7}}$x$'][index % 3]}")
    (tmp_path / "labels.csv").write_text("\n".join(lines), encoding="utf-8")
    report = write_report(train_scored_run(tmp_path / "labels.csv", tmp_path / "run", (0.7, 0.3, 0)))
    page = ParsedPage(report)
    expected = [MARKUP_LABEL, "病叶", "_{{7*7}}$x$", "There is no test split", "Validation accuracy", "Not exported"]
    assert [text for text in expected if text not in page.text] == []
    assert not any(text in page.text for text in ("are synthetic", "Timelines", str(tmp_path)))
    assert "script" not in page.tags
    assert all(link.startswith(("#", "data:")) for link in page.links)
    assert "data:font/woff" in page.text
    images = [base64.b64decode(link.partition(",")[2]) for link in page.links if link.startswith("data:image/jpeg")]
    assert images
    assert not any(b"Exif" in image or b"secret" in image for image in images)
