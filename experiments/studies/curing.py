"""The curing paper's studies. Its latencies are for an Intel N5095."""

from experiments.studies.study import Published, Study, Variant
from leaf_jax.device.labels import CURING_STATES

TFSNET = Published(98.71, 98.56, 98.57, parameters=203_058, macs=172.39, size=0.78, latency=21)


def _build_variant(
    model: str, *scores: float, cost: tuple[int, float, float, float], name: str | None = None
) -> Variant:
    """`scores` are accuracy and optionally precision and recall; `cost` is parameters, MACs, size and latency."""
    accuracy, precision, recall = (*scores, None, None)[:3]
    return Variant(name or model, Published(accuracy, precision, recall, None, *cost), model)


def _build_per_state(precision: list[float], recall: list[float], f1: list[float]) -> Published:
    """Each argument is a column of Table 2: seven states, then the mean."""
    *states, mean = zip(precision, recall, f1, strict=True)
    return Published(None, *mean, per_class=dict(zip(CURING_STATES, states, strict=True)))


UNCORRECTED = _build_per_state(
    [94.0, 89.5, 95.5, 97.3, 96.7, 93.9, 98.0, 95.6],
    [100.0, 93.0, 87.1, 97.3, 95.7, 95.2, 99.4, 95.4],
    [96.9, 91.2, 91.1, 97.3, 96.2, 94.5, 98.7, 95.5],
)
CORRECTED = _build_per_state(
    [100.0, 92.9, 96.3, 99.0, 96.8, 96.5, 99.1, 97.2],
    [96.3, 97.0, 96.8, 97.7, 97.5, 96.5, 99.1, 97.3],
    [98.1, 94.9, 96.5, 98.3, 97.1, 96.5, 99.1, 97.3],
)

COLOUR = Study(
    "colour",
    "Does correcting each camera's colour help?",
    (Variant("uncorrected", UNCORRECTED, correct_colour=False), Variant("corrected", CORRECTED)),
    source="Table 2 of the curing paper, for STDC with plain convolutions",
    model="stdc",
)

ABLATION = Study(
    "ablation",
    "What do the separable stem (SSC), depthwise (DSC) and dilated (DC) convolutions, and SimAM add?",
    (
        _build_variant("stdc", 97.42, cost=(763_495, 338.29, 2.91, 20)),
        _build_variant("stdc-ssc", 97.87, cost=(756_610, 343.67, 2.89, 24)),
        _build_variant("stdc-dc", 98.32, cost=(757_159, 370.52, 2.89, 28)),
        _build_variant("stdc-dsc", 96.86, cost=(203_607, 162.24, 0.78, 16)),
        _build_variant("stdc-ssc-dc", 98.26, cost=(756_622, 344.35, 2.89, 30)),
        _build_variant("stdc-ssc-dsc", 97.19, cost=(203_058, 172.02, 0.78, 19)),
        _build_variant("stdc-dsc-dc", 97.53, cost=(203_607, 162.24, 0.78, 18)),
        _build_variant("stdc-ssc-dsc-dc", 97.87, cost=(203_058, 172.39, 0.78, 21)),
        _build_variant("tfsnet", 98.71, cost=(203_058, 172.39, 0.78, 21)),
    ),
    source="Table 3 of the curing paper",
    note="tfsnet is stdc-ssc-dsc-dc with SimAM.",
)

ATTENTION = Study(
    "attention",
    "Which attention module suits TFSNet?",
    (
        Variant("simam", TFSNET, "tfsnet"),
        _build_variant("tfsnet-se", 97.65, 97.47, 97.57, cost=(203_058, 172.39, 0.78, 24), name="se"),
        _build_variant("tfsnet-ca", 97.59, 97.51, 97.47, cost=(280_002, 173.77, 1.07, 27), name="ca"),
        _build_variant("tfsnet-cbam", 96.80, 96.59, 96.60, cost=(254_650, 173.58, 1.17, 31), name="cbam"),
        _build_variant("tfsnet-eca", 97.14, 97.08, 97.10, cost=(203_070, 173.07, 0.78, 26), name="eca"),
    ),
    source="Table 4 of the curing paper",
    note="The paper's parameter count for SE is inconsistent: it omits SE's weights.",
)

BASELINES = Study(
    "baselines",
    "How does the network compare with standard ones?",
    (
        Variant("proposed", TFSNET),
        _build_variant("resnet18", 97.14, 97.03, 97.14, cost=(11_180_000, 1823.53, 42.65, 69)),
        _build_variant("efficientnet-b0", 96.18, 95.93, 96.16, cost=(4_020_000, 411.56, 15.32, 66)),
        _build_variant("efficientnetv2-s", 97.98, 97.83, 97.87, cost=(20_320_000, 2924.08, 77.53, 231)),
        _build_variant("mobilenetv3-large", 97.48, 97.85, 97.33, cost=(4_230_000, 228.38, 16.15, 45)),
        _build_variant("mobilenetv4", 94.00, 94.20, 93.54, cost=(2_990_000, 305.72, 11.4, 67)),
        _build_variant("shufflenetv2", 96.58, 96.49, 96.56, cost=(1_260_000, 151.69, 4.81, 30)),
        _build_variant("fastvit", 94.39, 94.17, 94.19, cost=(3_260_000, 550.3, 12.43, 85)),
        _build_variant("mobilevit", 96.80, 96.64, 96.76, cost=(1_330_000, 263.44, 5.08, 69)),
    ),
    source="Table 5 of the curing paper, whose proposed network is TFSNet",
    model="tfsnet",
    paper_trains_from_scratch=True,
)

LEAKAGE = Study(
    "leakage",
    "How much does the paper's split inflate the accuracy?",
    (
        Variant("by-run"),
        Variant("by-frame", leaky_multiplicity=1),
        Variant("augment-then-split", Published(98.71), leaky_multiplicity=3),
    ),
    source="Table 5 of the curing paper, for TFSNet; it is an accuracy by its own split",
    model="tfsnet",
    note=(
        "Every variant is tested on the same unseen runs. The leaky ones split the other runs' frames at random, and "
        "“by its own split” is the accuracy that they would have reported. The gap between the two is the inflation."
    ),
)

STUDIES = (COLOUR, ABLATION, ATTENTION, BASELINES, LEAKAGE)
