"""Giving each label record its image."""

from collections.abc import Iterator
from dataclasses import replace

from dpp.data.file_index import normalize_name
from dpp.data.image_index import ImageIndex, ImageReference, format_ambiguity
from dpp.data.records import LabelRecord, LabelSet


def pair_records(
    labels: LabelSet, index: ImageIndex, problems: list[tuple[str, str]]
) -> Iterator[LabelRecord]:
    """Yield the records that have an image, and add the others to `problems`."""
    references = [ImageReference(item.image_name, item.label_file, item.split) for item in labels.records]
    if not labels.is_sidecar:
        matches = index.resolve_references(references)
    else:
        # The name stated in a file goes stale when files are renamed, so the file's own name comes first.
        matches = index.pair_sidecars(references)
        paired_images = {image for images in matches for image in images}
        positions = [position for position, item in enumerate(references) if _names_another_image(item)]
        stated_matches = index.resolve_references([references[position] for position in positions])
        for position, stated_images in zip(positions, stated_matches, strict=True):
            record = labels.records[position]
            if stated_images and paired_images.isdisjoint(stated_images):
                matches[position] = [*matches[position], *stated_images]
            elif stated_images and matches[position]:
                kind = "label file that names another image, paired by its own name"
                problems.append((kind, f"{record.label_file}: {record.image_name}"))
    for record, images in zip(labels.records, matches, strict=True):
        if len(images) == 1:
            record.image = images[0]
            yield record
        elif images:
            error = format_ambiguity(record.label_file, images)
            yield from (replace(record, image=image, error=error) for image in images)
        else:
            location = f"{record.label_file}: {record.image_name}" if record.image_name else record.label_file
            problems.append(("labels with no matching image left out", str(location)))


def _names_another_image(sidecar: ImageReference) -> bool:
    name = normalize_name(sidecar.name.replace("\\", "/").rpartition("/")[2])
    return bool(name) and normalize_name(sidecar.label_file.stem) not in (name, name.rpartition(".")[0])
