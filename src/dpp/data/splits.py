"""Which split an image is in, according to list files and to the names of index files."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from dpp.data.dataset import parse_split_name
from dpp.data.file_index import normalize_name
from dpp.data.image_index import ImageIndex, ImageReference, format_ambiguity, split_words
from dpp.data.parsing import read_lines
from dpp.errors import DppError


@dataclass
class SplitLists:
    """The splits that a data.yaml or files such as train.txt state."""

    by_image: dict[Path, list[str]] = field(default_factory=dict)
    names: set[str] = field(default_factory=set)  # an image that is not listed is in none of these
    files: set[Path] = field(default_factory=set)
    problems: list[tuple[str, str]] = field(default_factory=list)

    def add_images(self, split: str, images: Iterable[Path]) -> None:
        self.names.add(split)
        for image in images:
            if split in (splits := self.by_image.setdefault(image, [])):
                self.problems.append(("image listed twice, read once", str(image)))
            else:
                splits.append(split)

    def read_list(self, split: str, path: Path, index: ImageIndex) -> list[Path]:
        """Return the images that the text file `path` lists."""
        self.files.add(path)
        lines = [(number, text) for number, text in read_lines(path) if not text.startswith("#")]
        # Some lists have a second column, with a label file or a flag.
        names = [text if index.has_name(text) else text.rsplit(maxsplit=1)[0] for _, text in lines]
        matches = index.resolve_references([ImageReference(name, path, split) for name in names])
        for (number, text), images in zip(lines, matches, strict=True):
            if len(images) > 1:
                raise DppError(format_ambiguity(path, images))
            if not images:
                self.problems.append(("listed image not found", f"{path}, line {number}: {text}"))
        return [images[0] for images in matches if images]


def read_split_lists(text_files: Sequence[Path], index: ImageIndex) -> SplitLists:
    """Read the files named after a split, such as VOC's ImageSets/Main/train.txt."""
    paths = [
        path
        for path in text_files
        if (parse_split_name(path.stem) or normalize_name(path.stem) == "trainval")
        and not index.has_name(path.stem)  # the labels of train.jpg
    ]
    # VOC's other tasks have lists of their own.
    paths = [path for path in paths if normalize_name(path.parent.name) == "main"] or paths
    with_train = {path.parent for path in paths if parse_split_name(path.stem) == "train"}
    lists = SplitLists(files={path for path in text_files if "imagesets" in index.get_directory(path).parts})
    trainval_images = []
    for path in paths:
        if split := parse_split_name(path.stem):
            if images := lists.read_list(split, path, index):
                lists.add_images(split, images)
        elif path.parent not in with_train:
            trainval_images += lists.read_list("train", path, index)
    if trainval_images:
        lists.add_images("train", [image for image in trainval_images if image not in lists.by_image])
    return lists


def infer_index_splits(paths: Sequence[Path], index: ImageIndex) -> dict[Path, str | None]:
    """Return the split that each index file's name or directory states.

    Words that all the names share come last, since they describe the data: train_wagons_test.json.
    """
    words = {path: Counter(split_words(path.stem)) for path in paths}
    common_words = next(iter(words.values()), Counter[str]()).copy()
    for counts in words.values():
        common_words &= counts

    def parse_words(counts: Counter[str], path: Path) -> str | None:
        splits = sorted(set(filter(None, map(parse_split_name, counts))))
        if len(splits) > 1 and splits != ["train", "val"]:
            raise DppError(f"{path}: its name could mean the split {splits[0]} or {splits[1]}; rename it")
        return splits[0] if len(splits) == 1 else None

    return {
        path: parse_words(counts - common_words, path)
        or index.get_directory(path).split
        or parse_words(counts, path)
        for path, counts in words.items()
    }
