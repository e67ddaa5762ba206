"""The options of a training run, and each task's defaults. It imports nothing heavy, so `--help` can use it."""

import hashlib
import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from leaf_jax.data.augmentation import Augmentation
from leaf_jax.data.split_fractions import TASK_FRACTIONS, SplitFractions
from leaf_jax.data.table_options import DEFAULT_TABLE_OPTIONS, TableOptions
from leaf_jax.errors import LeafError
from leaf_jax.training.recipes import CURING_PAPER, FINE_TUNE, MATURITY_PAPER, Recipe

if TYPE_CHECKING:
    from leaf_jax.models.network import NetworkConfig

INPUT_SIZES = range(32, 1025, 32)
MAX_BATCH_SIZE = 4096


@dataclass(frozen=True)
class Experiment:
    """A task's presets. The defaults suit images of plants taken at any rotation."""

    name: str = "images"
    split: SplitFractions = TASK_FRACTIONS["seedlings"]
    synthetic_task: Literal["maturity", "curing"] = "maturity"  # the dataset to generate if no data is given
    paper_model: str = "maturity"
    paper_recipe: Recipe = MATURITY_PAPER
    best_model: str = "mobilenetv3-large"
    augmentation: Augmentation = FINE_TUNE.augmentation  # of the `best` recipe


EXPERIMENTS = {
    "maturity": Experiment("maturity", TASK_FRACTIONS["maturity"]),
    "curing": Experiment(
        "curing",
        TASK_FRACTIONS["curing"],
        synthetic_task="curing",
        paper_model="tfsnet",
        paper_recipe=CURING_PAPER,
        best_model="tfsnet",
        # The leaves hang vertically, and nearly every IP camera burns in a timestamp.
        augmentation=Augmentation(rotation=15, brightness=0.2, zoom=0.3, shift=0.08, text_probability=0.5),
    ),
    "seedlings": Experiment("seedlings", TASK_FRACTIONS["seedlings"]),
}


@dataclass(frozen=True)
class Options:
    """The arguments of a training run. `None` selects the default of the experiment or the recipe."""

    data: Path | str | None = None  # a directory, a table or a TFDS name; None selects synthetic images
    out: Path | None = None  # the run directory
    recipe: Literal["best", "paper"] | Recipe = "best"
    model: str | None = None
    # A custom network, for which `model` is only a name. Quoted, or `inspect.signature` fails on the missing import.
    network: "NetworkConfig | None" = None  # noqa: UP037
    weights: str | None = None  # a hub name, a safetensors file, a directory, a run directory or "none"
    teacher: str | None = None  # the run directory of a distillation teacher
    epochs: int | None = None
    size: int | None = None
    batch: int | None = None
    seed: int = 0
    split: SplitFractions | None = None
    learning_rate: float | None = None
    table: TableOptions = DEFAULT_TABLE_OPTIONS

    def __post_init__(self) -> None:
        if self.recipe not in ("best", "paper") and not isinstance(self.recipe, Recipe):
            raise LeafError(f"recipe must be 'best', 'paper' or a Recipe, not {self.recipe!r}.")
        if self.size is not None and self.size not in INPUT_SIZES:
            raise LeafError(f"size must be a multiple of 32 up to {INPUT_SIZES[-1]}, not {self.size}.")
        if self.batch is not None and not 2 <= self.batch <= MAX_BATCH_SIZE:
            raise LeafError(f"batch must be from 2 to {MAX_BATCH_SIZE}, not {self.batch}.")
        if self.epochs is not None and self.epochs < 1:
            raise LeafError(f"epochs must be at least one, not {self.epochs}.")
        if not 0 <= self.seed < 2**31:
            raise LeafError(f"seed must be from 0 to {2**31 - 1}, not {self.seed}.")
        if self.learning_rate is not None and not 0 < self.learning_rate < math.inf:
            raise LeafError(f"learning_rate must be positive and finite, not {self.learning_rate}.")


def get_run_directory(experiment: Experiment, options: Options) -> Path:
    """Return `options.out`, or else a directory under runs/ that is named for `experiment` and a hash of `options`.

    The same command must find its run again in every release, so the hashed text never changes: a new option is
    appended only when it is given.
    """
    text = (
        f"Options(data={options.data!r}, out=None, recipe={options.recipe!r}, model={options.model!r}, "
        f"network={options.network!r}, weights={options.weights!r}, teacher={options.teacher!r}, "
        f"epochs={options.epochs!r}, size={options.size!r}, batch={options.batch!r}, seed={options.seed!r}, "
        f"split={options.split!r})"
    )
    if (table := options.table) != DEFAULT_TABLE_OPTIONS:
        text += (
            f"TableOptions(root={table.root!r}, encoding={table.encoding!r}, path_column={table.path_column!r}, "
            f"label_column={table.label_column!r}, group_column={table.group_column!r}, "
            f"time_column={table.time_column!r})"
        )
    if options.learning_rate is not None:
        text += f"learning_rate={options.learning_rate!r}"
    suffix = "" if options == Options() else "-" + hashlib.sha256(text.encode()).hexdigest()[:6]
    return options.out or Path("runs") / f"{experiment.name}{suffix}"
