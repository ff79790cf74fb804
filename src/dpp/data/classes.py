"""Classes by name: one table from several files, merging data sets, and selecting classes."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from pathlib import Path

import numpy as np

from dpp.data.dataset import SPLITS, Dataset
from dpp.data.file_index import normalize_name
from dpp.errors import DppError
from dpp.spec import Category


def normalize_class_name(name: str) -> str:
    """Return a key that is equal for "Traffic light", "traffic_light" and "traffic-light"."""
    return re.sub(r"(?<=\w)[\s_-]+(?=\w)", " ", normalize_name(name.strip()))


def create_class_table(
    class_lists: Sequence[Sequence[Category]], box_counts: Counter[str], problems: list[tuple[str, str]]
) -> tuple[list[Category], dict[str, int]]:
    """Return the classes sorted by id, and each spelling's index among them.

    Files may number classes differently, so names decide and the first list's ids win. Names in no list
    follow alphabetically, from 1 as is customary for VOC.
    """
    ids: dict[str, int] = {}
    distinct_keys = set()
    for classes in class_lists:
        for category in classes:
            ids.setdefault(category.name, category.id)
        key_counts = Counter(map(normalize_class_name, {category.name for category in classes}))
        distinct_keys |= {key for key, count in key_counts.items() if count > 1}
    undeclared = sorted(
        box_counts.keys() - ids.keys(), key=lambda name: (box_counts[name], name), reverse=True
    )
    spellings = defaultdict(list)
    for name in (*ids, *undeclared):
        spellings[normalize_class_name(name)].append(name)
    canonical_names: dict[str, str] = {}
    for key, names in spellings.items():
        # "Cat" is a typo of "cat", unless one list has both. "K" and "k" are letters or chess pieces.
        is_merged = key not in distinct_keys and len(key) > 2
        canonical_names |= {name: names[0] if is_merged else name for name in names}
        if len(names) > 1:
            outcome = "merged" if is_merged else "kept apart"
            problems.append((f"similar class names {outcome}", ", ".join(names)))
    by_id: dict[int, str] = {}
    max_id = 0
    for name in (*ids, *sorted(undeclared)):
        if canonical_names[name] == name:
            class_id = ids[name] if name in ids and ids[name] not in by_id else max_id + 1
            by_id[class_id], max_id = name, max(max_id, class_id)
    classes = [Category(id=class_id, name=name) for class_id, name in sorted(by_id.items())]
    indices = {category.name: index for index, category in enumerate(classes)}
    return classes, {name: indices[canonical] for name, canonical in canonical_names.items()}


def _find_class(name: str, names: Sequence[str], keys: dict[str, list[int]]) -> int | None:
    """Return the index of the exact name, or else of the only name with the same normalized form."""
    indices = keys.get(normalize_class_name(name), [])
    return next(
        (index for index in indices if names[index] == name), indices[0] if len(indices) == 1 else None
    )


def _index_by_key(names: Sequence[str]) -> dict[str, list[int]]:
    keys: dict[str, list[int]] = {}
    for index, name in enumerate(names):
        keys.setdefault(normalize_class_name(name), []).append(index)
    return keys


def select_classes(dataset: Dataset, class_names: Iterable[str]) -> Dataset:
    """Return a copy with only these classes, in the data set's order. Every image stays."""
    names = [category.name for category in dataset.classes]
    keys, selected = _index_by_key(names), set()
    for name in class_names:
        if (index := _find_class(name, names, keys)) is None:
            nearest = ", ".join(get_close_matches(name, names, n=5, cutoff=0))
            raise DppError(f"{dataset.root} has no class {name!r}; the nearest names are {nearest}")
        selected.add(index)
    if not selected:
        raise DppError("classes must name at least one class")
    label_map = np.full(len(names), -1)
    label_map[sorted(selected)] = range(len(selected))
    return dataset.remap_classes([dataset.classes[index] for index in sorted(selected)], label_map)


def merge_datasets(datasets: Sequence[Dataset]) -> Dataset:
    """Concatenate each split. Classes match by name; the first data set's spelling, order and ids win."""
    if len(datasets) == 1:
        return datasets[0]
    formats = " + ".join(dict.fromkeys(dataset.format for dataset in datasets))
    merged = Dataset(datasets[0].root, formats, splits={name: [] for name in SPLITS})
    owners: dict[Path, Dataset] = {}
    for position, dataset in enumerate(datasets):
        names = [category.name for category in merged.classes]
        keys, ids, label_map = _index_by_key(names), {category.id for category in merged.classes}, []
        for category in dataset.classes:
            if (index := _find_class(category.name, names, keys)) is None:
                index, new_id = len(merged.classes), max(ids) + 1 if category.id in ids else category.id
                merged.classes.append(Category(id=new_id, name=category.name))
                ids.add(new_id)
            label_map.append(index)
        paths = {sample.path.resolve() for samples in dataset.splits.values() for sample in samples}
        if shared := paths & owners.keys():
            raise DppError(
                f"{min(shared)} is in data set {position + 1} ({dataset.root}) and in an earlier one "
                f"({owners[min(shared)].root}); pass each image once"
            )
        owners |= dict.fromkeys(paths, dataset)
        for name, samples in dataset.remap_classes([], np.array(label_map, dtype=np.int64)).splits.items():
            merged.splits[name] += samples
        merged.problems += dataset.problems
        for name, messages in dataset.unreadable_images.items():
            merged.unreadable_images.setdefault(name, {}).update(messages)
    for dataset in datasets:
        present = _index_by_key([category.name for category in dataset.classes])
        if missing := [
            item.name for item in merged.classes if normalize_class_name(item.name) not in present
        ]:
            kind = "data set that lacks classes of another, whose objects count as background in it"
            merged.problems.append((kind, f"{dataset.root}: {', '.join(missing)}"))
    merged.splits = {name: samples for name, samples in merged.splits.items() if samples}
    return merged
