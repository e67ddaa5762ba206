"""Study declarations and the user's selection among them. `--help` imports this module, so it has no heavy import."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from leaf_jax.errors import LeafError

MAX_REPEATS = 100


@dataclass(frozen=True)
class Published:
    """A paper's figures for one variant, at its printed precision. Scores are percentages."""

    accuracy: float | None = None
    precision: float | None = None
    recall: float | None = None
    f1: float | None = None
    parameters: int | None = None
    macs: float | None = None  # millions
    size: float | None = None  # megabytes
    latency: float | None = None  # milliseconds
    fps: float | None = None
    validation: float | None = None  # accuracy
    per_class: Mapping[str, tuple[float, float, float]] = field(default_factory=dict)  # precision, recall, F1


@dataclass(frozen=True)
class Variant:
    """One row of a study's tables: its differences from the study's network and recipe."""

    name: str
    paper: Published = field(default_factory=Published)
    model: str | None = None  # `{backbone}` expands to the backbone of the study's network
    named_recipe: Literal["best", "paper"] | None = None  # overrides --recipe
    recipe: Mapping[str, Any] = field(default_factory=dict)  # overrides fields of the `Recipe`
    correct_colour: bool = True
    leaky_multiplicity: int = 0  # if above 0, augment each frame to this many samples and then split them at random


@dataclass(frozen=True)
class Study:
    """A comparison of variants that are trained and tested on the same splits."""

    name: str
    question: str
    variants: tuple[Variant, ...]  # each is compared with the first
    source: str = ""  # cites the published figures
    model: str | None = None  # the default for --model; None uses the recipe's network
    cam_methods: tuple[Literal["grad-cam", "score-cam", "activation"], ...] = ("grad-cam",)
    tests_robustness: bool = False  # also evaluate under noise, brightness and occlusion
    paper_trains_from_scratch: bool = False  # `--recipe paper` then loads no ImageNet weights
    images_per_class: tuple[int, int] | None = None  # upper limits for the train and validation splits
    note: str = ""


@dataclass(frozen=True)
class StudyRequest:
    """The values of --study, --only, --seeds and --folds."""

    study: str | None = None  # a name or `all`; None makes the plain run a study of one variant
    only: tuple[str, ...] = ()
    seeds: int = 1
    folds: int | None = None

    def __post_init__(self) -> None:
        if not 1 <= self.seeds <= MAX_REPEATS:
            raise LeafError(f"--seeds must be from 1 to {MAX_REPEATS}, not {self.seeds}.")
        if self.folds is not None and not 2 <= self.folds <= MAX_REPEATS:
            raise LeafError(f"--folds must be from 2 to {MAX_REPEATS}, not {self.folds}.")
        if self.only and not self.study:
            raise LeafError("--only selects variants of a study. Name the study with --study.")
