"""Class activation maps (Grad-CAM, Score-CAM and the maximum activation), for an array or an image file."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal, get_args

import cv2
import jax
import numpy as np
from jaxtyping import Array, Float, Int, UInt8
from matplotlib import colormaps
from scipy.special import softmax

from leaf_jax.device.calibration import Calibration, select_calibration
from leaf_jax.device.labels import match_label
from leaf_jax.device.photo import open_image, read_photo
from leaf_jax.errors import LeafError
from leaf_jax.models.network import Network, NetworkConfig, Variables, backbone_of
from leaf_jax.ops.mode import EXPORT
from leaf_jax.runs.directory import Run, load_run, read_metrics
from leaf_jax.training.inference import INFERENCE_BATCH_SIZE, compute_logits_and_features

Method = Literal["grad-cam", "score-cam", "activation"]
METHODS: tuple[Method, ...] = get_args(Method)
METHOD_TITLES = {"grad-cam": "Grad-CAM", "score-cam": "Score-CAM", "activation": "Maximum activation"}
MAX_OVERLAY_SIZE = 896  # pixels

Image = UInt8[np.ndarray, "height width 3"]
HeatMap = Float[np.ndarray, "size size"]  # from 0 to 1, for each pixel of the network's input
FeatureMap = Float[np.ndarray, "height width channels"]


def compute_activation_map(
    config: NetworkConfig,
    variables: Variables,
    image: Image,
    method: Method = "grad-cam",
    target: int | None = None,
    channels: int | None = None,
) -> tuple[HeatMap, Float[np.ndarray, " classes"]]:
    """Compute a class activation map.

    Args:
        config: The network.
        variables: Its trained variables.
        image: The network's input.
        method: One of `METHODS`.
        target: The index of the class to explain. By default the predicted class.
        channels: Limits Score-CAM, which costs a forward pass per channel, to this many of the highest variance.

    Returns:
        The heat map and the image's logits.
    """
    if method not in METHODS:
        raise LeafError(f"Unknown method {method!r}. Choose from {', '.join(METHODS)}.")
    logits, feature_map, features, last_stage = jax.device_get(_compute_activations(config, variables, image))
    target = int(logits.argmax()) if target is None else target
    if method == "activation":
        return _upsample_map(config, feature_map.max(2), len(image)), logits
    if method == "score-cam":
        # The added zero channel masks the whole image, which gives the baseline score.
        feature_map = np.pad(_select_top_variance_channels(feature_map, channels), ((0, 0), (0, 0), (0, 1)))
        scores = _score_masked_images(config, variables, image, feature_map)[:, target]
        weights = scores - scores.mean()  # uncentred weights give nearly the same map for every class
    elif _is_global_average(features, feature_map):  # the gradient is then constant: the classifier's kernel
        weights = np.asarray(variables["params"]["classifier"]["kernel"])[:, target]
    else:
        feature_map, weights = last_stage, np.asarray(_compute_mean_gradient(config, variables, last_stage, target))
    return _upsample_map(config, np.maximum(feature_map @ weights, 0), len(image)), logits


def overlay_heat_map(image: Image, heat: HeatMap) -> Image:
    """Blend `heat` over `image`, from blue at 0 to red at 1."""
    colours = colormaps["turbo"](cv2.resize(heat, image.shape[1::-1]), bytes=True)[..., :3]
    return cv2.addWeighted(np.ascontiguousarray(image), 0.55, np.ascontiguousarray(colours), 0.45, 0)


# XLA's convolutions run slower than the tuned kernels but compile faster, which dominates for a few images.
@partial(jax.jit, static_argnums=0)
def _compute_activations(config: NetworkConfig, variables: Variables, image: Image) -> tuple[Array, ...]:
    logits, activations = Network(config).apply(variables, image[None], EXPORT)
    last_stage = activations[max(name for name in activations if name[0] == "c" and name[1:].isdigit())]
    return logits[0], activations["map"][0], activations["features"][0], last_stage[0]


@partial(jax.jit, static_argnums=0)
def _compute_mean_gradient(
    config: NetworkConfig, variables: Variables, last_stage: FeatureMap, target: Int[Array, ""]
) -> Array:
    def compute_logit(stage_output: Array) -> Array:
        return Network(config).apply(variables, [stage_output[None]], EXPORT, method=Network.classify)[0][0, target]

    return jax.grad(compute_logit)(last_stage).mean((0, 1))


def _is_global_average(features: np.ndarray, feature_map: FeatureMap) -> bool:
    if features.shape != feature_map.shape[2:]:
        return False
    return bool(np.abs(features - feature_map.mean((0, 1), np.float64)).max() <= 1e-2 * np.abs(feature_map).max())


def _select_top_variance_channels(feature_map: FeatureMap, limit: int | None) -> FeatureMap:
    """Score-CAM assumes non-negative activations, so the positive and negative parts count as separate channels."""
    parts = np.maximum(np.concatenate([feature_map, -feature_map], 2), 0)
    variances = parts.var((0, 1))
    return parts[..., np.argsort(-variances)[: np.count_nonzero(variances)][:limit]]


def _score_masked_images(
    config: NetworkConfig, variables: Variables, image: Image, feature_map: FeatureMap
) -> Float[np.ndarray, "channels classes"]:
    """Return the probabilities of `image` masked by each channel of `feature_map`."""
    baseline = 255 * np.array(backbone_of(config).mean, np.float32)  # input normalization maps this colour to 0
    variables, channels, logits = jax.device_put(variables), feature_map.transpose(2, 0, 1), []
    for start in range(0, len(channels), INFERENCE_BATCH_SIZE):
        masks = np.stack(
            [_upsample_map(config, channel, len(image)) for channel in channels[start : start + INFERENCE_BATCH_SIZE]]
        )
        masked = np.rint(baseline + masks[..., None] * (image - baseline)).astype(np.uint8)
        logits.append(compute_logits_and_features(config, variables, masked)[0])
    return softmax(np.concatenate(logits), axis=1)


def _upsample_map(config: NetworkConfig, cells: Float[np.ndarray, "height width"], size: int) -> HeatMap:
    """Normalize `cells` to the range 0 to 1, and upsample them to `size` × `size`.

    A padded 3×3 convolution at stride 2 centres cell i on pixel 2i, so a plain resize would shift the map by half a
    cell (16 pixels) down and right. Only VGG, which pools 2×2, centres each cell on its square. Past the last cell,
    the map fades to 0.
    """
    scale = len(cells) / size
    offset = (scale - 1) / 2 if config.backbone in ("vgg16", "vgg19") else 0
    pixel_to_cell = np.array([[scale, 0, offset], [0, scale, offset]])
    normalized = ((cells - cells.min()) / (np.ptp(cells) or 1)).astype(np.float32)
    return cv2.warpAffine(normalized, pixel_to_cell, (size, size), flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)


@dataclass(frozen=True)
class Explanation:
    """The result of `explain`."""

    path: Path
    label: str  # the predicted label
    explained: str  # the label that the heat map is for
    probabilities: dict[str, float]
    heat: HeatMap  # spans the whole image
    picture: Image  # the heat map blended over the image, in the image's aspect ratio


def explain(
    run: Run | Path | str,
    photo: Path | str,
    method: Method = "grad-cam",
    label: str | None = None,
    calibration: Calibration | None = None,
) -> Explanation:
    """Classify an image and compute its class activation map.

    Args:
        run: A trained run, or its directory.
        photo: The image file.
        method: `grad-cam`, `score-cam` or `activation`.
        label: The class to explain. By default the predicted class.
        calibration: Used in place of the image's `calibration.json`.

    Returns:
        The prediction, the heat map and its overlay.
    """
    run, path = run if isinstance(run, Run) else load_run(run), Path(photo)
    labels, target = run.index.labels, None if label is None else find_label_index(run, label)
    image = read_photo(path, run.config.size)
    if correction := select_calibration(run.folder, run.config.calibrated, path, calibration):
        image = correction.apply(image)
    heat, logits = compute_activation_map(run.config.network, run.variables, image, method, target)
    probabilities = softmax(logits / read_metrics(run.folder).get("temperature", 1.0))
    predicted = labels[logits.argmax()]
    blended = overlay_heat_map(np.asarray(open_image(path, MAX_OVERLAY_SIZE)), heat)
    by_label = dict(zip(labels, probabilities.tolist(), strict=True))
    return Explanation(path, predicted, predicted if target is None else labels[target], by_label, heat, blended)


def find_label_index(run: Run, label: str) -> int:
    """Return the output index of `label` in `run`, matching by name. Raise `LeafError` if there is none."""
    match = match_label(label, run.index.labels)
    if match is None:
        raise LeafError(f"{run.folder} has no label {label!r}. Choose from {', '.join(run.index.labels)}.")
    return run.index.labels.index(match)
