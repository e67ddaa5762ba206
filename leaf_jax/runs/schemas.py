"""The stored schemas of a run's config.json, metrics.json and training history.

Each `name=` is a key on disk and never changes, whatever the attribute is called. A field has a default only if
files of format 1 may lack its key, and the default is the behaviour of those files.
"""

from typing import TYPE_CHECKING, Literal, TypedDict

from msgspec import Struct, field

if TYPE_CHECKING:  # the stage that writes a section of metrics.json defines its type
    from experiments.studies.records import DeploymentMetrics, StudyMetrics
    from leaf_jax.evaluation.metrics import Scores
    from leaf_jax.export.validation import ExportResult

FORMAT_VERSION = 2  # of config.json and metrics.json

# The columns of history.csv, and of the table that a checkpoint stores by position.
HISTORY_COLUMNS = (
    "epoch",
    "size",
    "learning_rate",
    "loss",
    "accuracy",
    "validation_loss",
    "validation_accuracy",
    "seconds",
)


class StdcSchema(Struct):
    widths: tuple[int, ...] = field(name="widths")
    separable_stem: bool = field(name="separable_stem")
    depthwise: bool = field(name="depthwise")
    dilated: bool = field(name="dilated")
    downsample_first: bool = field(name="downsample_first")
    attention: str | None = field(name="attention")


class PyramidSchema(Struct):
    width: int = field(name="width")
    spatial_attention: bool = field(name="spatial_attention")
    channel_attention: bool = field(name="channel_attention")
    reduction: int = field(name="reduction")


class NetworkSchema(Struct):
    backbone: str | StdcSchema = field(name="backbone")
    pyramid: PyramidSchema | None = field(name="pyramid")
    classes: int = field(name="classes")


class AugmentationSchema(Struct):
    rotation: float = field(name="rotation")
    mirror: bool = field(name="mirror")
    brightness: float = field(name="brightness")
    noise: float = field(name="noise")
    zoom: float = field(name="zoom")
    shift: float = field(name="shift")
    noise_share: float = field(name="noise_share", default=1.0)
    sharp_share: float = field(name="sharp_share", default=0.0)
    text_probability: float = field(name="text_probability", default=0.0)


class RecipeSchema(Struct):
    optimizer: Literal["adam", "adamw", "rmsprop", "sgd"] = field(name="optimizer")
    learning_rate: float = field(name="learning_rate")
    schedule: Literal["constant", "plateau", "cosine"] = field(name="schedule")
    epochs: int = field(name="epochs")
    batch: int = field(name="batch")
    augmentation: AugmentationSchema = field(name="augmentation")
    momentum: float = field(name="momentum")
    weight_decay: float = field(name="weight_decay")
    passes: int = field(name="passes")
    minimum_steps: int = field(name="minimum_steps")
    label_smoothing: float = field(name="label_smoothing")
    rarest_share: float = field(name="rarest_share")
    early_scale: float = field(name="early_scale")
    early_share: float = field(name="early_share")
    frozen_stride: int = field(name="frozen_stride", default=0)
    snapshots: int = field(name="snapshots", default=1)
    epsilon_in_sqrt: bool = field(name="epsilon_in_sqrt", default=True)
    full_size_interval: int = field(name="full_size_interval", default=0)


class ConfigSchema(Struct):
    """config.json. `RunConfig` documents the fields."""

    model: str = field(name="model")
    network: NetworkSchema = field(name="network")
    recipe: RecipeSchema = field(name="recipe")
    size: int = field(name="size")
    seed: int = field(name="seed")
    weights: str | None = field(name="weights")
    teacher: str | None = field(name="teacher")
    licence: str | None = field(name="licence")
    calibrated: bool = field(name="calibrated")
    fingerprint: str = field(name="fingerprint")
    split: tuple[float, float, float] | None = field(name="split", default=None)


class EpochSummary(Struct, frozen=True):
    """One entry of a run's training history."""

    epoch: int = field(name="epoch")  # counted from 1
    size: int = field(name="size")  # the input size of its validation, in pixels
    learning_rate: float = field(name="learning_rate")  # the mean over its steps
    loss: float = field(name="loss")
    accuracy: float = field(name="accuracy")
    validation_loss: float = field(name="validation_loss")
    validation_accuracy: float = field(name="validation_accuracy")
    seconds: float = field(name="seconds")


class TrainingMetrics(TypedDict):
    history: list[dict[str, float]]  # one entry per epoch, keyed by HISTORY_COLUMNS
    best_epoch: int
    seconds: float


class RunMetrics(TypedDict, total=False):
    """metrics.json. Each stage of the pipeline adds its sections when it completes."""

    training: TrainingMetrics
    temperature: float
    validation: Scores
    test: Scores
    export: ExportResult
    study: StudyMetrics
    deployment: DeploymentMetrics
