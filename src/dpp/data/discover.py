"""Opening a data set from its directory or its index file, in any format."""

import gc
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from dpp.data.assembly import assemble_dataset
from dpp.data.dataset import Dataset
from dpp.data.file_index import iterate_files, normalize_name
from dpp.data.formats.coco import decode_coco_index, is_coco, is_other_coco_task, read_coco
from dpp.data.formats.cvat import is_cvat, read_cvat
from dpp.data.formats.label_studio import is_label_studio, read_label_studio
from dpp.data.formats.labelme import is_labelme, read_labelme_record
from dpp.data.formats.voc import read_voc_record
from dpp.data.formats.yolo import is_class_list, read_yolo
from dpp.data.formats.yolo_config import find_config, read_config_splits
from dpp.data.image_index import ImageIndex
from dpp.data.images import is_image
from dpp.data.parsing import JsonDocument, read_xml
from dpp.data.records import LabelRecord, LabelSet
from dpp.data.splits import SplitLists, read_split_lists
from dpp.errors import DppError

_VOC_MASK_DIRECTORY = re.compile(r"[\\/]Segmentation(Class|Object)\w*[\\/]")
_DOCUMENTATION = re.compile(r"(readme|licen[sc]e).*|.*\.(md|cache)|thumbs\.db|desktop\.ini", re.IGNORECASE)
# A file that does not parse is a corrupt index, rather than another program's file, if it has one of these.
_INDEX_NAME = re.compile(r"instances_.*|_?annotations(\.coco)?|(train|val|valid|test)\d*", re.IGNORECASE)
_INDEX_CONTENT = re.compile(rb'"(images|annotations)"\s*:\s*\[\s*\{|<annotations>')


@contextmanager
def _disable_gc() -> Iterator[None]:
    """The collector would scan a large index's millions of records repeatedly, and free none."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_disable_gc()
def open_dataset(data: str | os.PathLike[str]) -> Dataset:
    """Read the data set in a directory, or the one that an index file such as data.yaml describes.

    Every file below the directory is used, or is listed in `Dataset.problems`.
    """
    path = Path(os.path.abspath(data))  # noqa: PTH100 (collapses ".." and keeps links)
    if not path.exists():
        raise DppError(
            f"{data}: no such directory or file. `dpp data demo DIR` draws a small data set to try."
        )
    is_explicit = not path.is_dir()
    root = path.parent if is_explicit else path
    if is_explicit and normalize_name(root.name) == "annotations":
        root = root.parent
    problems: list[tuple[str, str]] = []
    images, files = [], []
    for file in iterate_files(root, lambda output: problems.append(("output of dpp skipped", str(output)))):
        if not is_image(file):
            files.append(file)
        elif not _VOC_MASK_DIRECTORY.search(str(file), len(str(root))):
            images.append(file)
    index = ImageIndex(root, images)
    label_sets, lists = _read_label_sets(files, path if is_explicit else None, index)
    if not is_explicit:
        used_files = lists.files.union(*(labels.files for labels in label_sets))
        unused_files = [
            file for file in files if file not in used_files and not _DOCUMENTATION.fullmatch(file.name)
        ]
        problems += [("file not used", str(file)) for file in unused_files]
    if not any(labels.records for labels in label_sets):
        skipped = ", ".join(location for _, location in problems[:5])
        raise DppError(
            f"{data}: found no labels with images. Expected COCO, Label Studio or LabelMe .json files, "
            "VOC or CVAT .xml files, or YOLO .txt files named after their images."
            + (f" Not used: {skipped}" if skipped else "")
        )
    return assemble_dataset(label_sets, lists, index, problems, reports_unlabelled=not is_explicit)


def _read_label_sets(
    files: Sequence[Path], index_file: Path | None, index: ImageIndex
) -> tuple[list[LabelSet], SplitLists]:
    """Return each format's labels, in order of precedence, and the splits that lists state."""
    by_suffix = defaultdict(list)
    for file in [index_file] if index_file else files:
        by_suffix[file.suffix.lower()].append(file)
    config = find_config(by_suffix[".yaml"] + by_suffix[".yml"] + by_suffix[".data"], index_file is not None)
    label_sets = [
        *_read_xml_files(by_suffix[".xml"], index, index_file is not None),
        *_read_json_files(by_suffix[".json"], index, index_file is not None),
    ]
    lists = read_config_splits(config, index) if config else SplitLists()
    text_files = [file for file in files if file.suffix.lower() == ".txt"]
    if not index_file or config or is_class_list(index_file):
        # The file that the user passed overrides other class lists.
        is_overridden = index_file and (not config or config.read_class_names())
        yolo_files = [
            file for file in files if file == index_file or not (is_overridden and is_class_list(file))
        ]
        yolo = read_yolo(yolo_files, config, index, any(labels.records for labels in label_sets))
        yolo.is_authoritative = config is not None
        label_sets.insert(0 if config else len(label_sets), yolo)
    if not lists.names and any(labels.is_sidecar and labels.records for labels in label_sets):
        problems, lists = lists.problems, read_split_lists(text_files, index)
        lists.problems += problems
    return label_sets, lists


def _read_xml_files(paths: Sequence[Path], index: ImageIndex, is_explicit: bool) -> list[LabelSet]:
    voc, cvat_documents = LabelSet("VOC", is_sidecar=True), {}
    for path in paths:
        with _handle_parse_error(path, voc, index, is_explicit):
            document = read_xml(path)
            if document.tag.rpartition("}")[2] == "annotation":
                voc.add_sidecar(read_voc_record(document, path))
            elif is_cvat(document):
                cvat_documents[path] = document
    return [voc, read_cvat(cvat_documents, index)]


def _read_json_files(paths: Sequence[Path], index: ImageIndex, is_explicit: bool) -> list[LabelSet]:
    labelme, coco_indexes, label_studio_documents = LabelSet("LabelMe", is_sidecar=True), {}, []
    for path in paths:
        if not is_explicit and is_other_coco_task(path):
            continue
        with _handle_parse_error(path, labelme, index, is_explicit):
            document = JsonDocument(path)
            if is_coco(document):
                if content := decode_coco_index(document):
                    coco_indexes[path] = content
            elif is_labelme(document):
                labelme.add_sidecar(read_labelme_record(document))
            elif is_label_studio(document):
                label_studio_documents.append(document)
    return [read_coco(coco_indexes, index), read_label_studio(label_studio_documents, index), labelme]


@contextmanager
def _handle_parse_error(
    path: Path, sidecars: LabelSet, index: ImageIndex, is_explicit: bool
) -> Iterator[None]:
    """Classify a file that does not parse: one image's labels, an index, or another program's file."""
    try:
        yield
    except DppError as error:
        if is_explicit or _has_index_content(path):
            raise
        if index.has_name(path.stem):
            sidecars.add_sidecar(LabelRecord(path, error=str(error)))
        elif _INDEX_NAME.fullmatch(path.stem):
            raise


def _has_index_content(path: Path) -> bool:
    if not (path.is_file() and os.access(path, os.R_OK)):
        return False
    with path.open("rb") as file:
        return _INDEX_CONTENT.search(file.read(2**20)) is not None
