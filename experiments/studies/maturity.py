"""The maturity paper's studies. Its "mAP" column mostly repeats its accuracy, and is omitted."""

from experiments.studies.study import Published, Study, Variant

PROPOSED = Published(96.31, 96.47, 96.31, 96.33, parameters=3_357_276, size=13.7, fps=128.12, validation=96.3)


def _build_baseline(model: str, *scores: float, parameters: int, size: float, fps: float) -> Variant:
    accuracy, precision, recall, f1 = scores
    return Variant(model, Published(accuracy, precision, recall, f1, parameters, size=size, fps=fps), model)


ABLATION = Study(
    "ablation",
    "What do the feature pyramid (FPN), spatial attention (SP) and channel attention (SE) add?",
    (
        Variant("plain", Published(94.47, validation=95.37, parameters=3_238_089), "{backbone}"),
        Variant("fpn", Published(95.39, validation=96.06), "{backbone}+fpn"),
        Variant("fpn-se", Published(94.93, validation=95.14), "{backbone}+fpn-se"),
        Variant("fpn-sp", Published(94.01, validation=96.3), "{backbone}+fpn-sp"),
        Variant("fpn-sp-se", Published(96.31, validation=96.3, parameters=3_357_276), "{backbone}+fpn-sp-se"),
    ),
    source="Table 1 of the maturity paper, for MobileNetV1",
    model="maturity",
    cam_methods=("score-cam", "activation"),
)

KERAS_DEFAULTS = {"momentum": 0.0, "weight_decay": 0.0, "epsilon_in_sqrt": False}  # of the paper's TensorFlow 2.6
OPTIMIZERS = Study(
    "optimizers",
    "Which optimizer and learning rate train best?",
    tuple(
        Variant(
            f"{optimizer}-{rate}",
            Published(96.3 if (optimizer, rate) == ("adam", "5e-4") else None),
            recipe={"optimizer": optimizer, "learning_rate": float(rate), **KERAS_DEFAULTS},
        )
        for optimizer in ("adam", "rmsprop", "sgd")
        for rate in ("5e-4", "5e-3", "5e-5")
    ),
    source="section 3.2 of the maturity paper, for its own network",
    model="maturity",
    cam_methods=("score-cam",),
    note="Each optimizer has Keras 2.6's defaults: no momentum in SGD, and no weight decay.",
)

BASELINES = Study(
    "baselines",
    "How does the network compare with standard ones?",
    (
        Variant("proposed", PROPOSED),
        _build_baseline("vgg16", 79.72, 80.58, 79.72, 79.86, parameters=134_297_417, size=537.2, fps=48.14),
        _build_baseline("vgg19", 77.88, 78.49, 77.88, 77.81, parameters=139_607_113, size=558.5, fps=39.82),
        _build_baseline("resnet50", 92.17, 92.06, 92.17, 92.03, parameters=23_606_153, size=94.9, fps=77.19),
        _build_baseline("efficientnet-b0", 93.55, 93.7, 93.55, 93.59, parameters=4_061_100, size=16.8, fps=74.58),
        _build_baseline("efficientnet-b1", 95.85, 95.95, 95.85, 95.79, parameters=6_586_768, size=27.1, fps=59.37),
        _build_baseline("mobilenetv1", 94.47, 94.53, 94.47, 94.46, parameters=3_238_089, size=13.2, fps=196.41),
        _build_baseline("mobilenetv2", 94.01, 94.51, 94.02, 94.22, parameters=2_269_513, size=9.5, fps=133.63),
        _build_baseline("mobilenetv3-small", 94.93, 95.13, 95.42, 95.25, parameters=1_539_193, size=6.7, fps=145.66),
        _build_baseline("mobilenetv3-large", 96.31, 96.31, 96.29, 96.46, parameters=4_237_961, size=17.7, fps=107.18),
    ),
    source="Table 2 of the maturity paper, whose proposed network is MobileNetV1 with FPN, SP and SE",
    model="maturity",
    cam_methods=("score-cam",),
)

ROBUSTNESS = Study(
    "robustness",
    "How much accuracy is lost to noise, a change of brightness, or occlusion?",
    (Variant("proposed"),),
    model="maturity",
    cam_methods=(),
    tests_robustness=True,
)

STUDIES = (ABLATION, OPTIMIZERS, BASELINES, ROBUSTNESS)
