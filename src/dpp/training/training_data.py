"""From the user's data sets to one with training and validation splits, in the model's classes."""

from collections.abc import Sequence

from dpp.console import log_message
from dpp.data.classes import merge_datasets, select_classes
from dpp.data.dataset import Dataset, Sample
from dpp.data.images import read_image
from dpp.errors import DppError
from dpp.evaluation.classes import create_label_map
from dpp.spec import Category

type Holdout = tuple[tuple[str, ...], ...]  # for each data set, the names of its held-out images

# Not the run's seed: a run that starts from another's model must not validate on its training images.
_HOLDOUT_SEED = 0


def choose_holdout(dataset: Dataset) -> tuple[str, ...]:
    """Return the names of the training images to validate on, if there is no validation split."""
    if "val" in dataset.splits:
        return ()
    require_objects(dataset, "train")
    names: list[str] = []
    while not any(map(_is_scorable, dataset.splits.get("val", ()))):  # repeats only past corrupt images
        names += (new_names := dataset.choose_validation_names(_HOLDOUT_SEED))
        dataset = dataset.split_off_validation(new_names)
    return tuple(names)


def _is_scorable(sample: Sample) -> bool:
    try:
        return bool(sample.counted.any() and read_image(sample.path))
    except DppError:
        return False


def combine_datasets(datasets: Sequence[Dataset], holdout: Holdout, classes: Sequence[str] | None) -> Dataset:
    pairs = zip(datasets, holdout, strict=True)
    merged = merge_datasets(
        [dataset.split_off_validation(names) if names else dataset for dataset, names in pairs]
    )
    return merged if classes is None else select_classes(merged, classes)


def get_held_out_samples(datasets: Sequence[Dataset], holdout: Holdout) -> list[Sample]:
    pairs = zip(datasets, map(set, holdout), strict=True)
    return [
        sample
        for dataset, names in pairs
        for sample in dataset.splits.get("train", ())
        if sample.name in names
    ]


def remap_to_model_classes(dataset: Dataset, classes: Sequence[Category]) -> Dataset:
    """Label the data with the model's classes, which differ from the data's with a frozen detector."""
    if list(classes) == dataset.classes:
        return dataset
    return dataset.remap_classes(classes, create_label_map(dataset.classes, classes))


def require_objects(dataset: Dataset, split: str) -> None:
    if not any(sample.counted.any() for sample in dataset.split(split)):
        raise DppError(
            f"{dataset.root}: the {split} images have no object of the model's classes; see `dpp data check`"
        )


def log_dataset(dataset: Dataset, holdout: Holdout) -> None:
    if held_out_count := sum(map(len, holdout)):
        log_message(f"There is no validation split, so {held_out_count} training images are held out.")
    sizes = ", ".join(f"{len(dataset.splits[split])} {split}" for split in ("train", "val"))
    log_message(f"{dataset.format} data: {sizes} images, {len(dataset.classes)} classes.")
    for problem, problem_count in dataset.problem_counts().items():
        log_message(f"  {problem_count} × {problem}")
