"""Compare the state tracker with per-frame predictions, a moving average and elapsed time, with TFSNet at 64×64.

With --data, this is leave-one-run-out cross-validation over the timed runs. Without it, one network trains on synthetic
cures and is tested on new ones at 10-minute intervals. Repeating the command resumes.
"""

import argparse
import io
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.special import softmax

from experiments.curing import CURING
from leaf_jax.data.manifest import Dataset
from leaf_jax.data.splitting import assign_folds, assign_splits
from leaf_jax.data.synthetic import FRAME_SPACING, FRAMES_PER_STATE, render_cure_frame
from leaf_jax.device.model_info import ModelInfo
from leaf_jax.device.photo import decode_image
from leaf_jax.device.quality import find_quality_issue
from leaf_jax.device.tracker import estimate_state_hours
from leaf_jax.errors import LeafError, run_with_error_handling
from leaf_jax.evaluation.predictions import is_scored, load_predictions, score_run
from leaf_jax.evaluation.tracking import TRACKING_METHODS, Replay, TrackingScores, build_replays, score_replays
from leaf_jax.pipeline import load_dataset
from leaf_jax.runs.directory import Run, read_metrics
from leaf_jax.storage import write_atomically
from leaf_jax.training.inference import compute_logits_and_features
from leaf_jax.training.recipes import SYNTHETIC_DEMO
from leaf_jax.training.runtime import tune_process
from leaf_jax.training.trainer import train_run

IMAGE_SIZE = 64
RECIPE = replace(SYNTHETIC_DEMO, augmentation=CURING.augmentation, early_share=0.0)
FOLD_EPOCHS = 6
PACES = (0.7, 1.4)
TEST_SEEDS = range(2000, 2006)  # the tracker's constants were tuned on seeds 1000 to 1011
WHITE_BALANCE_STD = 0.08  # of each channel's gain between frames, on an unsteady camera
SAMPLES_PER_STATE = 288  # rendered frames; enough for the longest state at the slowest pace

CaseScores = dict[str, TrackingScores]  # by test case


@dataclass(frozen=True)
class SyntheticCure:
    """A network's predictions along one synthetic cure, dense enough to resample at any pace."""

    seed: int
    probabilities: np.ndarray  # [steady or unsteady, states × SAMPLES_PER_STATE, states]; NaN for a skipped frame
    training_hours: tuple[float, ...]  # the duration of each state in the training runs

    def build_replay(self, pace: float, unsteady: bool) -> Replay:
        """Sample every 10 minutes at `pace`, from the `unsteady` or steady camera. Durations vary as in training."""
        jitter = np.random.default_rng(self.seed).uniform(-2, 2, len(self.training_hours))
        ends = np.cumsum([0, *(np.array(FRAMES_PER_STATE) + jitter)]) * FRAME_SPACING.total_seconds() / 3600 / pace
        hours = np.arange(0, ends[-1], 1 / 6)
        indices = (np.interp(hours, ends, np.arange(len(ends))) * SAMPLES_PER_STATE).astype(int)
        probabilities = self.probabilities[int(unsteady), indices]
        usable = ~np.isnan(probabilities[:, 0])
        states = indices[usable] // SAMPLES_PER_STATE
        return Replay(hours[usable], [""] * len(states), states, probabilities[usable], self.training_hours)


def compare_methods(data: Path | None, output_directory: Path) -> CaseScores:
    """Score each method on the runs in `data`, or on synthetic cures if it is None. Trains in `output_directory`."""
    if data is not None:
        runs = list(_cross_validate_runs(data, output_directory))
        return _score_cases("", lambda pace: [replace(run, hours=run.hours / pace) for run in runs])
    cures = list(_predict_synthetic_cures(output_directory))
    steady = _score_cases("steady camera, ", lambda pace: [cure.build_replay(pace, False) for cure in cures])
    return steady | _score_cases("unsteady camera, ", lambda pace: [cure.build_replay(pace, True) for cure in cures])


def drop_first_half(run: Replay) -> Replay:
    """Keep the second half of `run`, as if the camera had started late."""
    half = slice(len(run.hours) // 2, None)
    return Replay(run.hours[half], run.cameras[half], run.truth[half], run.probabilities[half], run.state_hours)


def format_scores(scores: CaseScores) -> str:
    """Format `scores` as a Markdown table. Each cell has the error count, and the backward jumps in parentheses."""
    rows = [
        ["errors (backward jumps)", "frames", *TRACKING_METHODS.values()],
        ["---"] + ["--:"] * (len(TRACKING_METHODS) + 1),
    ]
    for name, case in scores.items():
        cells = [f"{case[method]['errors']:,} ({case[method]['backward_jumps']:,})" for method in TRACKING_METHODS]
        rows.append([name, f"{case['frames']:,}", *cells])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _score_cases(prefix: str, get_replays: Callable[[float], list[Replay]]) -> CaseScores:
    cases = {"whole runs": get_replays(1), "from mid-run": [drop_first_half(run) for run in get_replays(1)]}
    cases |= {f"{pace}× pace": get_replays(pace) for pace in PACES}
    return {prefix + name: score_replays(case) for name, case in cases.items()}


def _cross_validate_runs(data: Path, output_directory: Path) -> Iterator[Replay]:
    dataset = load_dataset(CURING, data, IMAGE_SIZE)
    runs = {record.group for record in dataset.manifest.records}
    if not dataset.manifest.ordered or None in runs or any(record.time is None for record in dataset.manifest.records):
        raise LeafError(f"{data} does not contain timed runs. Use <run>/<state>/*.jpg, with timestamps in the names.")
    folds = assign_folds(dataset, len(runs), seed=0)
    for fold, dataset in enumerate(folds, 1):
        run = _train_and_score(dataset, output_directory / f"{data.resolve().name}-fold-{fold}", FOLD_EPOCHS)
        predictions = load_predictions(run.folder, dataset.manifest, "test")
        usable = np.array([find_quality_issue(dataset.images[i]) is None for i in predictions.indices])
        yield from build_replays(predictions.records, predictions.probabilities, _build_tracker_info(run), usable)


def _predict_synthetic_cures(output_directory: Path) -> Iterator[SyntheticCure]:
    dataset = assign_splits(load_dataset(CURING, None, IMAGE_SIZE), (0.8, 0.2, 0), seed=0)
    run = _train_and_score(dataset, output_directory / "drawn", RECIPE.epochs)
    for seed in TEST_SEEDS:
        cache_path = run.folder / f"cure-{seed}.npy"
        if not cache_path.exists():
            np.save(content := io.BytesIO(), _predict_cure(run, seed))
            write_atomically(cache_path, content.getvalue())
        yield SyntheticCure(seed, np.load(cache_path), _build_tracker_info(run).state_hours)


def _train_and_score(dataset: Dataset, directory: Path, epochs: int) -> Run:
    run = train_run(dataset, directory, "tfsnet", replace(RECIPE, epochs=epochs))
    if not is_scored(directory):
        score_run(run, dataset)
    return run


def _build_tracker_info(run: Run) -> ModelInfo:
    labels = run.index.labels
    records = [record for record in run.index.records if record.split in ("train", "validation")]
    return ModelInfo("tfsnet", labels, IMAGE_SIZE, ordered=True, state_hours=estimate_state_hours(records, labels))


def _predict_cure(run: Run, seed: int) -> np.ndarray:
    count, rng = len(run.index.labels) * SAMPLES_PER_STATE, np.random.default_rng(seed)
    steady = np.stack([_round_trip_jpeg(render_cure_frame((i + 0.5) / count, seed)) for i in range(count)])
    gains = rng.normal(1, WHITE_BALANCE_STD, (count, 1, 1, 3)).astype(np.float32)
    images = np.concatenate([steady, (steady * gains).clip(0, 255).astype(np.uint8)])
    logits = compute_logits_and_features(run.config.network, run.variables, images)[0]
    probabilities: np.ndarray = softmax(logits / read_metrics(run.folder)["temperature"], axis=1)
    probabilities[[find_quality_issue(image) is not None for image in images]] = np.nan
    return probabilities.reshape(2, count, -1)


def _round_trip_jpeg(image: np.ndarray) -> np.ndarray:
    Image.fromarray(image).save(file := io.BytesIO(), "JPEG", quality=92)
    return decode_image(file.getvalue(), IMAGE_SIZE)


def _print_comparison(args: argparse.Namespace) -> None:
    scores = compare_methods(args.data, args.out)
    source = f"Leave-one-run-out on {args.data}." if args.data else "Synthetic cures: not a result on real leaves."
    result = {"drawn": args.data is None, "cases": scores}
    print(json.dumps(result) if args.json else f"{source}\n\n{format_scores(scores)}")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command with `arguments`, or with those of the process, and return its exit status."""
    parser = argparse.ArgumentParser("python -m experiments.tracking", description=__doc__)
    parser.add_argument("--data", type=Path, metavar="DIRECTORY", help="timed runs (default: synthetic cures)")
    parser.add_argument("--out", type=Path, default=Path("runs/tracking"), metavar="DIR", help="for the training runs")
    parser.add_argument("--json", action="store_true", help="print only JSON on standard output")
    args = parser.parse_args(arguments)
    return run_with_error_handling(lambda: _print_comparison(args))


if __name__ == "__main__":
    tune_process()
    raise SystemExit(main())
