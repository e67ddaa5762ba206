"""The studies of each experiment, including those that belong to neither paper's tobacco tables."""

from dataclasses import replace

from experiments.studies import curing, maturity
from experiments.studies.study import Published, Study, StudyRequest, Variant
from leaf_jax.errors import LeafError

REPEATS = Study("repeats", "How much does the accuracy vary?", (Variant("run"),))

PUBLISHED_SEEDLINGS = Study(
    "published",
    "How does the network compare with the results published for these seedlings?",
    (
        Variant("proposed", Published(96.63)),
        Variant("resnet50", Published(96.21), "resnet50"),
        Variant("efficientnet-b0", Published(96.52), "efficientnet-b0"),
    ),
    source="Table 3 of the maturity paper, whose proposed network is MobileNetV1 with FPN, SP and SE",
    model="maturity",
    cam_methods=("score-cam",),
    note="That table also quotes 95.61% for Faster R-CNN with a pyramid. It is a detector, and is not trained here.",
)


def _build_recipe_studies(model: str) -> tuple[Study, Study]:
    variants = Variant("paper", named_recipe="paper"), Variant("best", named_recipe="best")
    study = Study("recipes", "Does the `best` recipe beat the paper's?", variants, model=model, cam_methods=())
    question = "With 20 images of each class, does the `best` recipe beat the paper's?"
    return study, replace(study, name="few-photos", question=question, images_per_class=(16, 4))


STUDIES = {
    "maturity": (*maturity.STUDIES, *_build_recipe_studies("mobilenetv3-large")),
    "curing": (*curing.STUDIES, *_build_recipe_studies("tfsnet")),
    "seedlings": (PUBLISHED_SEEDLINGS, *maturity.STUDIES, *_build_recipe_studies("mobilenetv3-large")),
}


def list_study_names(experiment: str) -> list[str]:
    """List the values of --study for the experiment named `experiment`."""
    return [*(study.name for study in STUDIES.get(experiment, ())), "all"]


def select_studies(experiment: str, request: StudyRequest) -> list[Study]:
    """Select the studies and variants of `experiment` that `request` names, in declaration order."""
    if request.study is None:
        return [REPEATS]
    studies = [study for study in STUDIES.get(experiment, ()) if request.study in (study.name, "all")]
    if not studies:
        raise LeafError(
            f"There is no study named {request.study!r}. Choose from {', '.join(list_study_names(experiment))}."
        )
    names = dict.fromkeys(variant.name for study in studies for variant in study.variants)
    if unknown := [name for name in request.only if name not in names]:
        raise LeafError(f"There is no variant named {unknown[0]!r} in {request.study}. Choose from {', '.join(names)}.")
    selected = request.only or names
    filtered = [replace(study, variants=tuple(v for v in study.variants if v.name in selected)) for study in studies]
    return [study for study in filtered if study.variants]
