"""Combining the records of every label file into one data set, and accounting for what is left."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from dpp.data.classes import create_class_table, normalize_class_name
from dpp.data.dataset import SPLITS, Dataset
from dpp.data.image_index import ImageIndex
from dpp.data.images import read_header
from dpp.data.pairing import pair_records
from dpp.data.records import Corners, LabelledBox, LabelRecord, LabelSet
from dpp.data.splits import SplitLists
from dpp.errors import DppError

# More invalid labels than this are a systematic error, which leaving images out would hide.
MAX_INVALID_FRACTION = 0.05
# Formats round coordinates differently.
_BOX_TOLERANCE_PIXELS = 1.5

type _Entry = tuple[LabelSet, LabelRecord]


def assemble_dataset(
    label_sets: Sequence[LabelSet],
    lists: SplitLists,
    index: ImageIndex,
    problems: list[tuple[str, str]],
    reports_unlabelled: bool,
) -> Dataset:
    """`label_sets` are in order of precedence. `problems` is extended, and becomes the data set's."""
    problems += lists.problems
    entries: dict[Path, list[_Entry]] = defaultdict(list)
    for labels in label_sets:
        problems += labels.problems
        for record in pair_records(labels, index, problems):
            entries[record.image or Path()].append((labels, record))
    main_counts = Counter(image_entries[0][0].format for image_entries in entries.values())
    main_format = max(main_counts, key=main_counts.__getitem__, default="")
    # Only YOLO omits the label file of an image with no object.
    has_backgrounds = main_format == "YOLO"
    images = dict.fromkeys([*lists.by_image, *index.images] if has_backgrounds else [*entries, *index.images])
    splits = _assign_splits(images, entries, lists, index, has_backgrounds)
    for image in images:
        if image in entries and image not in splits:
            problems.append(
                ("labelled image in no split left out", f"{entries[image][0][1].label_file}: {image}")
            )
        elif image not in splits and reports_unlabelled:
            problems.append(("image with no labels left out", str(image)))
    _remove_leaks(splits, problems)

    selected = {image: _select_entries(entries.get(image, []), problems) for image in splits}
    used_formats = {items[0][0].format for items in selected.values() if items}
    used_sets = [labels for labels in label_sets if labels.format in used_formats]
    name_counts = Counter(
        box.class_name for items in selected.values() for _, item in items[:1] for box in item.boxes
    )
    class_lists = [classes for labels in used_sets for classes in labels.class_lists]
    classes, class_indices = create_class_table(class_lists, name_counts, problems)
    dataset = Dataset(index.root, main_format, classes, problems=problems)
    errors = []
    for image, image_splits in splits.items():
        try:
            width, height, orientation = read_header(image)
        except DppError as error:
            problems.append(("unreadable image", str(error)))
            dataset.add_unreadable_image(image_splits, image, str(error))
            continue
        try:
            boxes = _resolve_boxes(selected[image], (width, height), orientation, problems)
        except DppError as error:
            errors.append(str(error))
            dataset.add_unreadable_image(image_splits, image, str(error))
            continue
        if not selected[image]:
            problems.append(("image with no label file, taken as background", str(image)))
        elif (entry := selected[image][0])[0].format != main_format:
            problems.append(
                (f"{entry[0].format} labels among {main_format} labels", str(entry[1].label_file))
            )
        image_id = selected[image][0][1].image_id if selected[image] else None
        annotations = [
            (box.corners, class_indices[box.class_name], box.crowd, box.difficult, box.area) for box in boxes
        ]
        for split in image_splits:
            dataset.add(split, image, (width, height), annotations, image_id)
    if len(errors) > MAX_INVALID_FRACTION * len(splits):
        raise DppError(
            errors[0] + (f" ({len(errors)} images have invalid labels)" if len(errors) > 1 else "")
        )
    problems += [("image with invalid labels left out", error) for error in errors]
    if not dataset.splits:
        causes = "; ".join(
            f"{kind}: {location}" for kind, location in list(dict(reversed(problems)).items())[:3]
        )
        raise DppError(f"{index.root}: found labels but no readable image for them ({causes})")
    dataset.splits = {name: dataset.splits[name] for name in SPLITS if name in dataset.splits}
    return dataset


def _assign_splits(
    images: Iterable[Path],
    entries: dict[Path, list[_Entry]],
    lists: SplitLists,
    index: ImageIndex,
    has_backgrounds: bool,
) -> dict[Path, list[str]]:
    """Return the splits of each image that is in any: by a list, else its label files, else its directory."""
    stated_names = lists.names | {record.split for items in entries.values() for _, record in items}
    labelled_directories = {index.get_directory(image) for image in entries}
    splits = {}
    for image in images:
        records = [record for _, record in entries.get(image, [])]
        if not records and not has_backgrounds:
            continue
        if image in lists.by_image:
            names = lists.by_image[image]
        elif names := list(dict.fromkeys(record.split for record in records if record.split)):
            names = [name for name in names if name not in lists.names]
        else:
            directory = index.get_directory(image)
            name = directory.split or (index.get_directory(records[0].label_file).split if records else None)
            # A directory of previews or masks has no label file, and is not background.
            is_data = name is not None or directory in labelled_directories
            names = [name or "train"] if is_data and (name or "train") not in stated_names else []
        splits[image] = names
    # A split without any label file is unlabelled, as test splits often are.
    labelled_names = {name for image, names in splits.items() if image in entries for name in names}
    splits = {image: [name for name in names if name in labelled_names] for image, names in splits.items()}
    return {image: names for image, names in splits.items() if names}


def _remove_leaks(splits: dict[Path, list[str]], problems: list[tuple[str, str]]) -> None:
    """Take an image that is also in another split out of training, unless no training image would remain."""
    has_own_images = ["train"] in splits.values()
    for image, names in splits.items():
        if len(names) > 1 and "train" in names:
            outcome = "left out of train" if has_own_images else "kept in each"
            problems.append((f"image in several splits, {outcome}", f"{image} ({', '.join(names)})"))
            splits[image] = [name for name in names if name != "train" or not has_own_images]


def _select_entries(entries: list[_Entry], problems: list[tuple[str, str]]) -> list[_Entry]:
    """Return the entries that must agree. A data.yaml, or an index file with a split, overrides the rest."""
    if len(entries) < 2:
        return entries
    formats_with_split = {labels.format for labels, record in entries if record.split}
    selected = [entry for entry in entries if entry[0].is_authoritative] or [
        (labels, record)
        for labels, record in entries
        if record.split or labels.format not in formats_with_split
    ]
    problems += [
        ("second labels of an image not used", f"{record.label_file}: {record.image}")
        for _, record in entries
        if record is not selected[0][1] and not _have_disjoint_classes(selected[0][1], record)
    ]
    return selected


def _have_disjoint_classes(first: LabelRecord, second: LabelRecord) -> bool:
    """Whether the files complement each other, as cats.json and dogs.json do."""
    return bool(first.file_classes and second.file_classes) and first.file_classes.isdisjoint(
        second.file_classes
    )


def _resolve_boxes(
    entries: Sequence[_Entry],
    size: tuple[int, int],
    orientation: int,
    problems: list[tuple[str, str]],
) -> list[LabelledBox]:
    """Return an image's boxes in pixels, if its records are valid and agree."""
    if not entries:
        return []
    first, *others = (record for _, record in entries)
    boxes = _convert_to_pixels(first, size, orientation)
    for other in others:
        other_boxes = _convert_to_pixels(other, size, orientation)
        if _have_disjoint_classes(first, other):
            # One file may be a copy of the other with renamed classes.
            if {box.corners for box in boxes} & {box.corners for box in other_boxes}:
                location = f"{first.label_file} and {other.label_file}: {first.image}"
                problems.append(("same box under two class names, read twice", location))
            boxes = [*boxes, *other_boxes]
        elif not _are_boxes_close(boxes, other_boxes, size):
            details = f"{first.image} ({len(boxes)} and {len(other_boxes)} boxes)"
            raise DppError(
                f"{first.label_file} has two different annotations of {details}; keep one"
                if first.label_file == other.label_file
                else f"{first.label_file} and {other.label_file} have different labels for {details}; "
                "remove one, or pass the index file to read"
            )
    problems += [
        ("shape with no box left out", f"{first.label_file}: {name}") for name in first.boxless_shapes
    ]
    return boxes


def _convert_to_pixels(record: LabelRecord, size: tuple[int, int], orientation: int) -> list[LabelledBox]:
    if record.error:
        raise DppError(record.error)
    (width, height), declared = size, record.declared_size
    is_stored_size = orientation >= 5 and declared == (height, width)
    if all(declared) and declared != size and not (is_stored_size and record.may_declare_stored_size):
        cause = "the labels ignore its EXIF rotation" if is_stored_size else "it was resized after labelling"
        raise DppError(
            f"{record.label_file} says {record.image} is {declared[0]:g}×{declared[1]:g}, but it displays "
            f"as {width}×{height}. Perhaps {cause}: correct the labels or the image."
        )
    if record.is_normalized:
        return [
            LabelledBox(_scale_corners(box.corners, width, height), box.class_name) for box in record.boxes
        ]
    # A normalized x plus a normalized width can approach 2.
    is_tiny = all(max(box.corners) < 2 for box in record.boxes)
    if is_tiny and any(value % 1 for box in record.boxes for value in box.corners):
        raise DppError(
            f"{record.label_file}: the boxes of {record.image} look like fractions of its size (normalized), "
            "but this format has pixels; multiply them by the width and height"
        )
    return record.boxes


def _scale_corners(corners: Corners, width: int, height: int) -> Corners:
    x1, y1, x2, y2 = corners
    return x1 * width, y1 * height, x2 * width, y2 * height


def _are_boxes_close(
    first: Sequence[LabelledBox], second: Sequence[LabelledBox], size: tuple[int, int]
) -> bool:
    """Compare each class's sorted coordinates. Some converters drop crowd, difficult and empty boxes."""

    def summarize(boxes: Iterable[LabelledBox]) -> dict[str, np.ndarray]:
        by_class = defaultdict(set)
        for box in boxes:
            x1, y1, x2, y2 = np.clip(box.corners, 0, size * 2).tolist()
            if x1 != x2 and y1 != y2:
                by_class[normalize_class_name(box.class_name)].add((x1, y1, x2, y2))
        return {key: np.sort(list(rows), axis=0) for key, rows in by_class.items()}

    def select_counted(boxes: Iterable[LabelledBox]) -> list[LabelledBox]:
        return [box for box in boxes if not (box.crowd or box.difficult)]

    for pair in ((first, second), (select_counted(first), select_counted(second))):
        left, right = map(summarize, pair)
        if left.keys() == right.keys() and all(
            rows.shape == right[key].shape and abs(rows - right[key]).max() <= _BOX_TOLERANCE_PIXELS
            for key, rows in left.items()
        ):
            return True
    return False
