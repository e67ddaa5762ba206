"""Run studies: validate the options, plan the runs, train the missing ones, and write the reports."""

import logging
from collections.abc import Sequence
from pathlib import Path

import jax

from experiments.studies.catalogue import select_studies
from experiments.studies.records import FORMAT_VERSION, MARKER_FILE, create_study_directory
from experiments.studies.report import write_study
from experiments.studies.results import VariantResult
from experiments.studies.study import Study, StudyRequest
from experiments.studies.training import check_initial_weights, train_variants
from experiments.studies.trials import (
    VariantTrials,
    build_trials,
    find_unmet_requirement,
    make_folds,
    plan_variant,
    subsample_per_class,
)
from leaf_jax.errors import LeafError
from leaf_jax.options import Experiment, Options
from leaf_jax.reporting.page import REPORT_FILE, SYNTHETIC_DATA_WARNING
from leaf_jax.reporting.tables import format_markdown
from leaf_jax.runs.directory import check_output_directory
from leaf_jax.storage import read_versioned, write_versioned

logger = logging.getLogger(__name__)


def run_studies(experiment: Experiment, options: Options, request: StudyRequest) -> list[Path]:
    """Train and report the requested studies. Repeating the call resumes, and skips the finished runs.

    Args:
        experiment: The task, which determines the available studies.
        options: The data and the training settings of all variants.
        request: The studies, variants, seeds and folds.

    Returns:
        The directory of each study.

    Raises:
        LeafError: The request is invalid, or a run failed. In the latter case the other variants are still reported.
    """
    output_directory = options.out or Path("runs") / f"{experiment.name}-studies"
    studies = select_studies(experiment.name, request)
    _check_options(options, request, studies, output_directory)
    planned = _plan_studies(experiment, options, request, studies, output_directory)
    all_variants = [item for _, variants in planned for item in variants]
    check_initial_weights(all_variants)
    output_directory.mkdir(parents=True, exist_ok=True)
    write_versioned(output_directory / MARKER_FILE, {}, FORMAT_VERSION)
    failures = train_variants(all_variants)
    directories = [_report_study(study, variants, failures, output_directory) for study, variants in planned]
    if all_variants[0].first_trial.dataset.manifest.synthetic:
        logger.info(SYNTHETIC_DATA_WARNING)
    if failures:
        raise LeafError(f"{len(failures)} of the runs failed, for the reasons above. The tables omit their variants.")
    return [directory for directory in directories if directory]


def _check_options(options: Options, request: StudyRequest, studies: Sequence[Study], output_directory: Path) -> None:
    if jax.process_count() > 1:
        raise LeafError("A study runs on one host. Start it without the cluster's settings.")
    if request.folds and options.split:
        raise LeafError("--folds makes its own splits. Omit --split.")
    if options.model and request.study and not any(study.model for study in studies):
        raise LeafError(f"The {request.study} study compares fixed networks. Omit --model.")
    if check_output_directory(output_directory, "study", MARKER_FILE):
        read_versioned(output_directory / MARKER_FILE, FORMAT_VERSION)  # rejects a newer format


def _plan_studies(
    experiment: Experiment, options: Options, request: StudyRequest, studies: Sequence[Study], output_directory: Path
) -> list[tuple[Study, list[VariantTrials]]]:
    all_plans = [[plan_variant(experiment, options, study, variant) for variant in study.variants] for study in studies]
    all_folds = make_folds(experiment, options, request, all_plans[0][0].size)
    planned: list[tuple[Study, list[VariantTrials]]] = []
    for study, plans in zip(studies, all_plans, strict=True):
        if reason := find_unmet_requirement(study, all_folds[0]):
            if not planned and study is studies[-1]:
                raise LeafError(reason)
            logger.info("Skipped: %s", reason)
            continue
        folds = [subsample_per_class(dataset, study.images_per_class, options.seed) for dataset in all_folds]
        pairs = zip(study.variants, plans, strict=True)
        planned.append(
            (study, [build_trials(*pair, folds, options, request.seeds, output_directory) for pair in pairs])
        )
    return planned


def _report_study(
    study: Study, variants: Sequence[VariantTrials], failures: dict[Path, str], output_directory: Path
) -> Path | None:
    errors = {v.name: failures[t.directory] for v in variants for t in v.trials if t.directory in failures}
    results = [VariantResult(item.variant, item.by_seed) for item in variants if item.name not in errors]
    if not results:
        return None
    runs = {item.name: [trial.directory.name for trial in item.trials] for item in variants}
    directory = create_study_directory(output_directory, study.name, {"runs": runs})
    warnings = [f"{name} failed, and is omitted. {error}" for name, error in errors.items()]
    print(f"\n## {study.name}\n\n{format_markdown(write_study(study, results, warnings, directory))}", flush=True)
    logger.info("The report is %s, with the tables and figures beside it.", directory / REPORT_FILE)
    return directory
