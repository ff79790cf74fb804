"""Drawing detections, their trails, and the routes that led to them."""

import colorsys
import math
from collections import deque
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageEnhance

from dpp.visualization.text import render_text

type Color = tuple[int, ...]
BoxAnnotations = tuple[NDArray[np.floating], NDArray[np.int64], Sequence[str]]  # boxes, labels, captions

# Okabe and Ito's colors, which color-blind readers can tell apart.
OPERATOR_COLORS = ((230, 159, 0), (86, 180, 233), (150, 150, 150))
OPERATOR_NAMES = ("dynamic", "static", "identity")
TRAIL_LENGTH = 30  # frames
_PANEL_SIDE, _GAP, _LINE_HEIGHT = 400, 10, 24
_BACKGROUND_COLOR, _TEXT_COLOR = (24, 24, 27), (240, 240, 240)


def _get_color(index: int) -> Color:
    """Consecutive indices get distant hues."""
    return tuple(round(255 * value) for value in colorsys.hsv_to_rgb((0.3 + index * 0.618034) % 1, 0.7, 1))


def _get_scale(image: Image.Image) -> float:
    return math.sqrt(image.width * image.height) / 400


def draw_detections(
    image: Image.Image,
    boxes: NDArray[np.floating],
    labels: NDArray[np.int64],
    captions: Sequence[str],
    *,
    track_ids: NDArray[np.int64] | None = None,
) -> Image.Image:
    """Return a copy of `image` with the boxes, colored by track if `track_ids` is given, else by class."""
    canvas, scale = image.copy(), _get_scale(image)
    draw = ImageDraw.Draw(canvas)
    color_indices = labels if track_ids is None else track_ids
    rows = list(zip(boxes.tolist(), color_indices.tolist(), captions, strict=True))
    for box, color_index, caption in reversed(rows):  # so that the best caption is on top
        color, mask = _get_color(color_index), render_text(caption, max(10, round(10 * scale)))
        draw.rectangle(box, outline=color, width=max(1, round(1.5 * scale)))
        left = max(0, min(int(box[0]), image.width - mask.width - 4))
        top = max(0, int(box[1]) - mask.height)
        draw.rectangle((left, top, left + mask.width + 3, top + mask.height), fill=color)
        draw.bitmap((left + 2, top), mask, fill="black")
    return canvas


class TrailDrawer:
    """Draws where each track's center was in the last `TRAIL_LENGTH` frames."""

    def __init__(self) -> None:
        self._history: deque[dict[int, list[float]]] = deque(maxlen=TRAIL_LENGTH)

    def draw_trails(
        self, canvas: Image.Image, boxes: NDArray[np.floating], track_ids: NDArray[np.int64]
    ) -> None:
        centers = (boxes[:, :2] + boxes[:, 2:]) / 2
        self._history.append(dict(zip(track_ids.tolist(), centers.tolist(), strict=True)))
        draw, width = ImageDraw.Draw(canvas), max(1, round(_get_scale(canvas)))
        for track_id in self._history[-1]:
            coordinates = [value for frame in self._history for value in frame.get(track_id, ())]
            draw.line(coordinates, _get_color(track_id), width)


def draw_routes(
    image: Image.Image,
    annotations: BoxAnnotations,
    stage_boxes: NDArray[np.float32],
    operators: NDArray[np.int64],
    costs: tuple[float, float],
) -> Image.Image:
    """Draw the detections beside a panel per stage, under a bar of the cost against the dense head's."""
    scale, thumbnail = _PANEL_SIDE / max(image.size), _resize_to_panel(image)
    panels: list[tuple[Image.Image, list[tuple[str, Color]]]] = [
        (_draw_thumbnail(image, annotations), [(f"{len(annotations[0])} found", _TEXT_COLOR)])
    ]
    dimmed = ImageEnhance.Brightness(thumbnail.convert("L").convert("RGB")).enhance(0.5)
    for stage, (proposals, choices) in enumerate(zip(stage_boxes, operators, strict=True)):
        counts = [(f"{(choices == j).sum()} {OPERATOR_NAMES[j]}", OPERATOR_COLORS[j]) for j in range(3)]
        panel = _draw_stage_panel(dimmed, proposals * scale, choices)
        panels.append((panel, [(f"Stage {stage}:", _TEXT_COLOR), *counts]))

    column_count, top = min(len(panels), 4), 2 * _LINE_HEIGHT + 2 * _GAP
    step_x, step_y = _PANEL_SIDE + _GAP, thumbnail.height + _LINE_HEIGHT + _GAP
    size = column_count * step_x + _GAP, top + math.ceil(len(panels) / column_count) * step_y
    sheet = Image.new("RGB", size, _BACKGROUND_COLOR)
    draw, fraction = ImageDraw.Draw(sheet), costs[0] / costs[1]
    title = f"Head cost: {costs[0]:.3g} of the dense head's {costs[1]:.3g} GFLOPs ({fraction:.0%})"
    draw.bitmap((_GAP, _GAP), render_text(title, 18), fill=_TEXT_COLOR)
    for length, bar_color in ((1, (70, 70, 75)), (min(fraction, 1), OPERATOR_COLORS[0])):
        draw.rectangle((_GAP, _GAP + 28, _GAP + length * (sheet.width - 2 * _GAP), _GAP + 38), fill=bar_color)
    for index, (panel, legend) in enumerate(panels):
        x, y = _GAP + index % column_count * step_x, top + index // column_count * step_y
        sheet.paste(panel, (x, y + _LINE_HEIGHT))
        for text, color in legend:
            draw.bitmap((x, y + 2), mask := render_text(text, 15), fill=color)
            x += mask.width + _GAP
    return sheet


def _draw_stage_panel(
    background: Image.Image, boxes: NDArray[np.float32], operators: NDArray[np.int64]
) -> Image.Image:
    panel = background.copy()
    draw = ImageDraw.Draw(panel, "RGBA")
    clipped_boxes = np.nan_to_num(boxes).clip(0, np.array(panel.size * 2) - 1)
    for operator, opacity, width in ((2, 70, 1), (1, 190, 1), (0, 255, 2)):
        for left, top, right, bottom in clipped_boxes[operators == operator].tolist():
            box = left, top, max(left, right), max(top, bottom)
            draw.rectangle(box, outline=(*OPERATOR_COLORS[operator], opacity), width=width)
    return panel


def draw_contact_sheet(
    examples: Sequence[tuple[Image.Image, BoxAnnotations]], column_count: int = 6
) -> Image.Image:
    step = _PANEL_SIDE + _GAP
    size = min(column_count, len(examples)) * step, math.ceil(len(examples) / column_count) * step
    sheet = Image.new("RGB", size, _BACKGROUND_COLOR)
    for index, (image, annotations) in enumerate(examples):
        sheet.paste(
            _draw_thumbnail(image, annotations), (index % column_count * step, index // column_count * step)
        )
    return sheet


def _draw_thumbnail(image: Image.Image, annotations: BoxAnnotations) -> Image.Image:
    boxes, labels, captions = annotations
    return draw_detections(_resize_to_panel(image), boxes * (_PANEL_SIDE / max(image.size)), labels, captions)


def _resize_to_panel(image: Image.Image) -> Image.Image:
    size = [max(1, round(side * _PANEL_SIDE / max(image.size))) for side in image.size]
    return image.resize(size, Image.Resampling.BILINEAR)
