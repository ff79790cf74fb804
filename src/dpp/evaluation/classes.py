"""Matching a data set's classes with a model's, by name."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from typing import NamedTuple

import numpy as np

from dpp.data.classes import normalize_class_name
from dpp.errors import DppError
from dpp.evaluation.matching import Indices
from dpp.spec import Category

ClassMap = Mapping[str, str | Sequence[str]]  # a data class's name -> the names of the model's classes
_MAX_SUGGESTED = 100  # a search for the nearest names costs as much as the model has classes


class ClassMapping(NamedTuple):
    """The classes that are scored: the data's, merged where several stand for one class of a model."""

    names: list[str]
    data_labels: Indices  # for each class of the data, its index in `names`
    model_labels: Indices  # for each class of the model, its index in `names`, or -1
    unmatched: dict[str, list[str]]  # the names that the model lacks, each with its nearest unused names


class _NameIndex:
    def __init__(self, classes: Sequence[Category]) -> None:
        self.names = [category.name for category in classes]
        self.labels_by_key = defaultdict(list)
        for label, name in enumerate(self.names):
            self.labels_by_key[_create_key(name)].append(label)

    def find_labels(self, name: str, reserved_names: Mapping[str, object] | None = None) -> list[int]:
        """The classes of exactly this name or, failing that, of the same key but not in `reserved_names`."""
        labels = self.labels_by_key.get(_create_key(name), [])
        exact = [label for label in labels if self.names[label] == name]
        return exact or [label for label in labels if self.names[label] not in (reserved_names or ())]


def _create_key(name: str) -> str:
    return normalize_class_name(name).replace(" ", "")


def _find_nearest_names(name: str, names: Iterable[str]) -> list[str]:
    names_by_key = {_create_key(candidate): candidate for candidate in names}
    return [names_by_key[key] for key in get_close_matches(_create_key(name), names_by_key, cutoff=0)]


def create_label_map(source: Sequence[Category], target: Sequence[Category]) -> Indices:
    """For each class in `source`, the index of the class in `target` with that name, or -1."""
    index = _NameIndex(target)
    return np.array([(index.find_labels(category.name) or [-1])[-1] for category in source], np.int64)


def create_class_mappings(
    data_classes: Sequence[Category], models: Sequence[Sequence[Category]], class_map: ClassMap | None = None
) -> list[ClassMapping]:
    """One mapping for each model's classes. All share `names`, so that the models can be compared."""
    data, indexes = _NameIndex(data_classes), [_NameIndex(classes) for classes in models]
    targets = _resolve_class_map(class_map or {}, data, indexes)
    # For each model: its label -> the data labels that it stands for.
    links: list[dict[int, list[int]]] = [defaultdict(list) for _ in models]
    data_names = dict.fromkeys(data.names)
    for index, model_links in zip(indexes, links, strict=True):
        for data_label, name in enumerate(data.names):
            mapped = [label for target in targets[data_label] for label in index.find_labels(target)]
            for label in mapped or index.find_labels(name, data_names):
                model_links[label].append(data_label)
        if not model_links:
            raise DppError(
                f"The model's classes ({', '.join(index.names[:6])}…) share no name with the data's "
                f"({', '.join(data.names[:6])}…); pass --class-map DATA_NAME=MODEL_NAME, or train on it first"
            )

    groups = np.arange(len(data.names))
    same_names = (data.find_labels(name) for name in data_names)
    for members in (*same_names, *(members for model_links in links for members in model_links.values())):
        if len(members) > 1:
            groups[np.isin(groups, groups[members])] = groups[members].min()
    data_labels = np.unique(groups, return_inverse=True)[1]
    member_names: dict[int, dict[str, None]] = defaultdict(dict)
    for name, label in zip(data.names, data_labels.tolist(), strict=True):
        member_names[label][name] = None
    names = [" + ".join(members) for members in member_names.values()]

    mappings = []
    for index, model_links in zip(indexes, links, strict=True):
        model_labels = np.full(len(index.names), -1)
        model_labels[list(model_links)] = data_labels[[members[0] for members in model_links.values()]]
        unused = [name for label, name in enumerate(index.names) if label not in model_links]
        unmatched = {
            names[label]: _find_nearest_names(names[label], unused) if rank < _MAX_SUGGESTED else []
            for rank, label in enumerate(np.setdiff1d(data_labels, model_labels))
        }
        mappings.append(ClassMapping(names, data_labels, model_labels, unmatched))
    return mappings


def _resolve_class_map(
    class_map: ClassMap, data: _NameIndex, models: Sequence[_NameIndex]
) -> defaultdict[int, list[str]]:
    """Data label -> model class names, with every name checked."""
    targets = defaultdict[int, list[str]](list)
    for data_name, value in class_map.items():
        model_names = [value] if isinstance(value, str) else list(value)
        for owner, indexes, names in (("data", [data], [data_name]), ("model", models, model_names)):
            for name in names:
                if not any(index.find_labels(name) for index in indexes):
                    nearest = _find_nearest_names(name, (item for index in indexes for item in index.names))
                    raise DppError(
                        f"--class-map DATA_NAME=MODEL_NAME: the {owner} has no class {name!r}; "
                        f"the nearest are {', '.join(nearest)}"
                    )
        for label in data.find_labels(data_name):
            targets[label] += model_names
    return targets
