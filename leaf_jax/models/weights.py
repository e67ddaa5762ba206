"""ImageNet weights from timm's safetensors files, by hub name or from a local file."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from safetensors import SafetensorError
from safetensors.numpy import load_file

from leaf_jax.errors import LeafError
from leaf_jax.models.backbones.backbone import Backbone, RenameRules
from leaf_jax.models.hub import fetch_hub_file
from leaf_jax.models.network import NetworkConfig, Variables, backbone_of

logger = logging.getLogger(__name__)

IMAGENET_CLASSES = 1000
WEIGHTS_FILE, CONFIG_FILE = "model.safetensors", "config.json"
TORCH_LEAF_NAMES = {"kernel": "weight", "scale": "weight", "bias": "bias", "mean": "running_mean", "var": "running_var"}

StateDict = Mapping[str, np.ndarray]


class PretrainedWeights(NamedTuple):
    """A network's variables after loading, and the licence of the loaded weights."""

    variables: Variables
    licence: str


class _Preprocessing(msgspec.Struct):
    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    license: str | None = None
    tag: str | None = None


class _TimmConfig(msgspec.Struct):
    architecture: str
    pretrained_cfg: _Preprocessing
    model_args: dict[str, object] = {}


def load_pretrained(config: NetworkConfig, variables: Variables, source: str) -> PretrainedWeights:
    """Load ImageNet weights into the body, the top if there is no pyramid, and a 1000-class classifier.

    Args:
        config: The network.
        variables: Its variables. Those that are not loaded are returned unchanged.
        source: A hub name, or the path of a timm safetensors file or of its directory.

    Raises:
        LeafError: The weights are unavailable or do not match the backbone.
    """
    backbone = backbone_of(config)
    if not backbone.renames:
        raise LeafError(f"Cannot load {source}: this network has no ImageNet weights. {_format_alternatives()}")
    submodules = ["body"] if config.pyramid else ["body", "head"]
    if not config.pyramid and config.classes == IMAGENET_CLASSES:
        submodules.append("classifier")
    try:
        if _is_hub_name(source):
            licence = _check_config(fetch_hub_file(source, CONFIG_FILE), backbone)
            file = fetch_hub_file(source, WEIGHTS_FILE)
        else:
            file = _find_weights_file(source)
            licence = _check_config(file.with_name(CONFIG_FILE), backbone)
        return PretrainedWeights(
            import_state_dict(variables, _read_state_dict(file), backbone.renames, submodules), licence
        )
    except LeafError as error:
        raise LeafError(
            f"Cannot initialize {config.backbone} from {source}: {error} {_format_alternatives(backbone)}"
        ) from error


def import_state_dict(variables: Variables, state: StateDict, renames: RenameRules, submodules: list[str]) -> Variables:
    """Return `variables` with tensors from a PyTorch state dict, which must match exactly.

    Args:
        variables: The network's variables, or their shapes.
        state: The state dict.
        renames: The rules that map variable paths to keys of `state`.
        submodules: Which of "body", "head" and "classifier" to replace.
    """
    flat = flatten_dict(variables)
    keys = {path: _get_torch_key(path, renames) for path in flat if path[1] in submodules}
    for path, key in keys.items():
        if key not in state:
            raise LeafError(f"architecture mismatch: missing tensor {key}.")
        flat[path] = _convert_tensor(key, state[key], flat[path].shape)

    # A deeper network of the same family has every tensor that a shallower one needs.
    roots = {key.partition(".")[0] for path, key in keys.items() if path[1] == "body"}
    for key in sorted(state.keys() - keys.values()):
        if key.partition(".")[0] in roots and not key.endswith("num_batches_tracked"):
            raise LeafError(f"architecture mismatch: unexpected tensor {key}.")
    return unflatten_dict(flat)


def _get_torch_key(path: tuple[str, ...], renames: RenameRules) -> str:
    key = ".".join([*path[1:-1], TORCH_LEAF_NAMES[path[-1]]])
    for pattern, replacement in renames:
        key = re.sub(pattern, replacement, key)
    return key


def _convert_tensor(key: str, tensor: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Convert a tensor from PyTorch's layout (OIHW for kernels) to Flax's, and validate it."""
    array = tensor.transpose(2, 3, 1, 0) if tensor.ndim == 4 else tensor.T
    if 0 < len(shape) < array.ndim:  # a dense layer that timm stores as a convolution, or a scale with unit axes
        array = array.reshape((-1, array.shape[-1]) if len(shape) == 2 else -1)
    if array.shape != shape:
        raise LeafError(f"architecture mismatch: tensor {key} has shape {tensor.shape}.")
    array = np.ascontiguousarray(array, np.float32)
    if not np.isfinite(array).all():
        raise LeafError(f"tensor {key} has non-finite values.")
    return array


def _is_hub_name(source: str) -> bool:
    has_file_suffix = source.endswith((".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".h5"))
    return bool(re.fullmatch(r"\w[\w-]*/[\w.-]+", source)) and not has_file_suffix and not Path(source).exists()


def _find_weights_file(source: str) -> Path:
    path = Path(source).expanduser()
    file = path / WEIGHTS_FILE if path.is_dir() else path
    if not file.exists() and len(candidates := list(path.glob("[!.]*.safetensors"))) == 1:
        return candidates[0]  # saved under the model's name
    if not file.is_file():
        raise LeafError(f"file not found: {file}.")
    return file


def _read_state_dict(file: Path) -> StateDict:
    try:
        return load_file(file)
    except SafetensorError as error:
        raise LeafError(
            f"invalid safetensors file ({error}). PyTorch's .pth and .bin files can execute code and are not loaded."
        ) from error


def _check_config(file: Path, backbone: Backbone) -> str:
    """Check the normalization and architecture, which shapes cannot reveal, and return the licence."""
    if not file.exists():
        if backbone.requires_config:
            raise LeafError(
                f"{CONFIG_FILE} is missing from its directory. Weights of these shapes exist for several input "
                "normalizations and paddings, which only that file distinguishes."
            )
        logger.warning("%s is missing: assuming input mean %s and std %s.", file, backbone.mean, backbone.std)
        return "unknown"
    try:
        config = msgspec.json.decode(file.read_bytes(), type=_TimmConfig)
    except msgspec.DecodeError as error:
        raise LeafError(f"{file} is not a timm model's config ({error}).") from error
    architecture, _, tag = (backbone.weights or "").removeprefix("timm/").partition(".")
    preprocessing = config.pretrained_cfg
    if config.architecture != architecture:
        raise LeafError(f"architecture mismatch: {CONFIG_FILE} specifies {config.architecture}, not {architecture}.")
    if changed := config.model_args.keys() - {"num_classes", "drop_rate", "drop_path_rate"}:
        raise LeafError(f"its {CONFIG_FILE} changes the architecture's {', '.join(sorted(changed))}.")
    if not np.allclose([preprocessing.mean, preprocessing.std], [backbone.mean, backbone.std]):
        raise LeafError(
            f"the weights expect inputs normalized by mean {preprocessing.mean} and std {preprocessing.std}, "
            f"but this backbone uses {backbone.mean} and {backbone.std}."
        )
    return preprocessing.license or (backbone.licence if preprocessing.tag == tag else "unknown")


def _format_alternatives(backbone: Backbone | None = None) -> str:
    alternatives = (
        "choose another backbone with --model (`leaf-jax models` lists them), or start from random weights with "
    )
    if backbone is None or backbone.weights is None:
        return f"You can {alternatives}--weights none."
    return (
        f"You can save {WEIGHTS_FILE} and {CONFIG_FILE} from https://huggingface.co/{backbone.weights} in one "
        f"directory and pass it with --weights DIRECTORY, {alternatives}--weights none."
    )
