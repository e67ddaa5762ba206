"""Expand a study's variants, seeds and folds into the runs to train."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np

from experiments.studies.records import compute_run_name
from experiments.studies.study import Study, StudyRequest, Variant
from leaf_jax.data.augmentation import Augmentation
from leaf_jax.data.cache import decode_images, get_cache_directory
from leaf_jax.data.manifest import SPLITS, Dataset, Split
from leaf_jax.data.splitting import assign_folds, assign_splits
from leaf_jax.data.transforms import augment_image
from leaf_jax.errors import LeafError
from leaf_jax.evaluation.predictions import Predictions, get_reported_split, load_predictions
from leaf_jax.models.registry import NETWORKS, network_named
from leaf_jax.options import Experiment, Options
from leaf_jax.pipeline import Plan, load_dataset, plan_run
from leaf_jax.runs.directory import is_run_directory, load_parent_records

LEAKY_HELD_OUT_FRACTION = 0.1  # for validation, and again for the leaky split's own test: the curing paper's 8:1:1


@dataclass(frozen=True, eq=False)
class Trial:
    """One training run: a variant with one seed on one fold."""

    directory: Path
    plan: Plan
    dataset: Dataset  # split by group; a leaky variant derives its own split from it
    seed: int
    leaky_multiplicity: int
    teacher: str | None

    @cached_property
    def predictions(self) -> Predictions:
        """The finished run's predictions on its test split, or on its validation split if it has none."""
        manifest = self.dataset.manifest
        return load_predictions(self.directory, manifest, get_reported_split(manifest))


@dataclass(frozen=True)
class VariantTrials:
    """A variant and its runs."""

    variant: Variant
    by_seed: list[list[Trial]]  # by seed, then by fold

    @property
    def name(self) -> str:
        return self.variant.name

    @property
    def first_trial(self) -> Trial:
        return self.by_seed[0][0]

    @property
    def trials(self) -> list[Trial]:
        return [trial for folds in self.by_seed for trial in folds]


def plan_variant(experiment: Experiment, options: Options, study: Study, variant: Variant) -> Plan:
    """Resolve the network, weights and recipe of `variant` in `study`, given `experiment` and the user's `options`."""
    from_run = is_run_directory(options.weights)
    options = replace(options, recipe=variant.named_recipe or options.recipe)
    base = plan_run(experiment, replace(options, model=options.model or (None if from_run else study.model)))
    model = variant.model or base.model
    if "{backbone}" in model:
        if not isinstance(base.network.backbone, str):
            raise LeafError(f"{base.model} does not support a pyramid. Set --model to a backbone, such as mobilenetv2.")
        model = model.format(backbone=base.network.backbone)
    network = base.network if model == base.model else network_named(model)
    # --weights fits one backbone. Variants with another backbone use their default weights.
    weights = options.weights if options.weights == "none" or network.backbone == base.network.backbone else None
    if weights is None and study.paper_trains_from_scratch and options.recipe == "paper":
        weights = "none"
    plan = plan_run(experiment, replace(options, model=model, weights=weights, size=base.size))
    recipe = replace(plan.recipe, **variant.recipe)
    if variant.leaky_multiplicity:  # the augmented samples replace the paper's passes
        recipe = replace(recipe, passes=max(1, recipe.passes // variant.leaky_multiplicity))
    return replace(plan, model=_get_canonical_name(plan), recipe=recipe)


def _get_canonical_name(plan: Plan) -> str:
    """Return the registry's name for the network: `maturity` for `mobilenetv1+fpn-sp-se`."""
    classes = plan.network.classes
    return next((name for name, net in NETWORKS.items() if replace(net, classes=classes) == plan.network), plan.model)


def build_trials(
    variant: Variant, plan: Plan, folds: list[Dataset], options: Options, seed_count: int, output_directory: Path
) -> VariantTrials:
    """Build a variant's trial for each seed and fold.

    Args:
        variant: The variant.
        plan: Its result from `plan_variant`.
        folds: The split dataset of each fold.
        options: Supplies the first seed and the teacher.
        seed_count: The number of consecutive seeds.
        output_directory: Its subdirectory `runs` contains the run directories.
    """
    if not variant.correct_colour:
        uncorrected = decode_images(folds[0].manifest, plan.size, correct_colour=False)
        folds = [replace(uncorrected, manifest=dataset.manifest) for dataset in folds]
    plan = replace(plan, network=replace(plan.network, classes=len(folds[0].manifest.labels)))

    def build_trial(dataset: Dataset, seed: int) -> Trial:
        settings = (plan, dataset, seed, variant.leaky_multiplicity, options.teacher)
        return Trial(output_directory / "runs" / compute_run_name(*settings), *settings)

    seeds = range(options.seed, options.seed + seed_count)
    return VariantTrials(variant, [[build_trial(dataset, seed) for dataset in folds] for seed in seeds])


def make_folds(experiment: Experiment, options: Options, request: StudyRequest, size: int) -> list[Dataset]:
    """Split the data once for all variants and seeds, so that all are tested on the same images.

    Args:
        experiment: Supplies the default data and split fractions.
        options: Supplies the data, the split fractions and the seed of the split.
        request: Supplies the number of folds. Without --folds there is one.
        size: The image size in pixels.
    """
    dataset = load_dataset(experiment, options.data, size, options.table)
    known = load_parent_records(options.weights, options.teacher)
    if request.folds:
        return assign_folds(dataset, request.folds, options.seed, known)
    return [assign_splits(dataset, options.split or experiment.split, options.seed, known)]


def find_unmet_requirement(study: Study, dataset: Dataset) -> str | None:
    """Return why `study` cannot run on `dataset`, or None if it can."""
    if not dataset.calibrated and not all(variant.correct_colour for variant in study.variants):
        return f"The {study.name} study needs images with a calibration.json. Create one with `leaf-jax calibrate`."
    needs_test_split = study.images_per_class or any(variant.leaky_multiplicity for variant in study.variants)
    if needs_test_split and not len(dataset.manifest.get_indices("test")):
        return f"The {study.name} study needs a test split. Set the test percentage of --split above 0."
    return None


def subsample_per_class(dataset: Dataset, limits: tuple[int, int] | None, seed: int) -> Dataset:
    """Limit each class's training and validation images. The rest get no split, and the test split is unchanged.

    Args:
        dataset: A split dataset.
        limits: The maximum per class for the train and validation splits, or None for no limit.
        seed: Seed of the selection.
    """
    if limits is None:
        return dataset
    records = list(dataset.manifest.records)
    for split, limit in zip(SPLITS[:2], limits, strict=True):
        counts = Counter[str]()
        for index in np.random.default_rng(seed).permutation(dataset.manifest.get_indices(split)):
            counts[records[index].label] += 1
            if counts[records[index].label] > limit:
                records[index] = replace(records[index], split=None)
    return replace(dataset, manifest=replace(dataset.manifest, records=tuple(records)))


@contextmanager
def open_leaky_dataset(dataset: Dataset, multiplicity: int, augmentation: Augmentation) -> Iterator[Dataset]:
    """Reproduce the curing paper's split: augment first, then assign the samples to splits at random.

    Args:
        dataset: A dataset that is split by group. Its test split is kept unchanged.
        multiplicity: The number of samples from each other image, including the original.
        augmentation: Generates the additional samples.

    Yields:
        A temporary dataset. The samples that the paper would test on have no split.
    """
    manifest, rng = dataset.manifest, np.random.default_rng(0)
    test_indices = manifest.get_indices("test")
    sources = np.repeat(np.union1d(manifest.get_indices("train"), manifest.get_indices("validation")), multiplicity)
    held_out_count = 2 * max(1, round(LEAKY_HELD_OUT_FRACTION * len(sources)))
    held_out: list[Split | None] = ["validation", None]
    samples = [
        replace(manifest.records[source], split=held_out[rank % 2] if rank < held_out_count else "train")
        for source, rank in zip(sources, rng.permutation(len(sources)), strict=True)
    ]
    records = (*samples, *(manifest.records[source] for source in test_indices))
    with TemporaryFile(dir=get_cache_directory("scratch")) as file:  # the samples need not fit in memory
        for index, source in enumerate((*sources, *test_indices)):
            image, is_augmented = dataset.images[source], index < len(sources) and index % multiplicity
            file.write((augment_image(image, len(image), augmentation, rng) if is_augmented else image).tobytes())
        file.flush()
        images = np.memmap(file, np.uint8, "r", shape=(len(records), *dataset.images.shape[1:]))
        fingerprint = f"{dataset.fingerprint} × {multiplicity}"
        yield Dataset(replace(manifest, records=records), images, fingerprint, dataset.calibrated)


def get_leaky_test_indices(dataset: Dataset) -> np.ndarray:
    """Return the indices that the paper would test on, in a `dataset` from `open_leaky_dataset`."""
    return np.flatnonzero([record.split is None for record in dataset.manifest.records])
