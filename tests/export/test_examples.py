"""The examples of docs/phone.md prepare an image as the image reader does, and name the recommended file."""

import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from leaf_jax.device.photo import read_photo
from leaf_jax.device.predictor import Predictor
from leaf_jax.export.validation import format_summary
from leaf_jax.reporting.summary import PHONE_FILES, build_findings, recommend_phone_file
from leaf_jax.runs.directory import read_metrics
from tests.manual import DOCS, extract_blocks

PAGE = DOCS / "phone.md"
KOTLIN_MAIN = """
fun main(arguments: Array<String>) {
    val (width, height, size) = arguments.map(String::toInt)
    val pixels = readln().split(" ").map(String::toInt).toIntArray()
    println(resizeRows(resizeRows(pixels, width, size), height, size).joinToString(" "))
}
"""


def test_docs_summary_and_report_recommend_the_same_file(exported_run):
    export = read_metrics(exported_run.folder)["export"]
    name = recommend_phone_file(export["files"])
    assert f"Copy `RUN/export/{name}` into your app" in PAGE.read_text("utf-8")
    examples = "".join(extract_blocks(PAGE, "python|kotlin|swift"))
    assert set(re.findall(r'"(model\.[\w.]*?)(?:\.tflite)?"', examples)) == {name.removesuffix(".tflite")}
    assert f"For a phone: {name} " in format_summary(export)
    scores = {"interval": (0, 1), "count": 1, "groups": 1, "accuracy": 1, "confusion": [[1]]}
    assert name in vars(build_findings("test", scores, ["label"], export)[-1]).values()


@pytest.mark.parametrize("failure", [{"withheld": "overflow"}, {"agreement": 0.98}])
def test_float32_file_is_recommended_when_the_float16_file_fails(failure):
    files = {name: {"withheld": None, "agreement": 1} for name in PHONE_FILES}
    files["model.fp16.tflite"] |= failure
    assert recommend_phone_file(files) == "model.tflite"


def test_litert_example_matches_the_predictor_on_a_rotated_display_p3_image(exported_run, display_p3_image):
    (example,) = [block for block in extract_blocks(PAGE, "python") if "ai_edge_litert" in block]
    directory = shutil.copytree(exported_run.folder / "export", display_p3_image.parent, dirs_exist_ok=True)
    command = [sys.executable, "-c", example + "print(*scores)"]
    label, scores = subprocess.check_output(command, cwd=directory, encoding="utf-8").splitlines()
    expected = Predictor(directory / "model.fp16.tflite").predict(display_p3_image)
    assert label == ("unsure" if expected.unsure else expected.label)
    np.testing.assert_allclose(np.float32(scores.split()), [*expected.probabilities.values()], atol=1e-5)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("kotlinc"), reason="needs the Kotlin compiler, kotlinc")
def test_kotlin_example_resizes_like_the_image_reader(tmp_path):
    (example,) = [block for block in extract_blocks(PAGE, "kotlin") if "fun resizeRows" in block]
    (tmp_path / "Resize.kt").write_text(example + KOTLIN_MAIN, "utf-8")
    subprocess.run(["kotlinc", "Resize.kt", "-include-runtime", "-d", "resize.jar"], cwd=tmp_path, check=True)
    # From 6 times the size on, the image reader first averages whole blocks of pixels, which differs slightly on noise.
    for width, height, tolerance in [(64, 64, 0), (40, 50, 1), (301, 203, 1), (1024, 768, 4)]:
        image = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
        Image.fromarray(image).save(tmp_path / "image.png")
        pixels = " ".join(map(str, (image @ (65536, 256, 1)).ravel()))
        command = ["java", "-jar", "resize.jar", str(width), str(height), "64"]
        output = subprocess.check_output(command, cwd=tmp_path, input=pixels, encoding="utf-8")
        argb = np.array(output.split(), int).reshape(64, 64, 1) >> (24, 16, 8, 0) & 255
        assert (argb[..., 0] == 255).all()
        assert np.abs(argb[..., 1:] - read_photo(tmp_path / "image.png", 64)).max() <= tolerance
