"""COCO's 80 classes. Their ids run from 1 to 90; a dash marks an unused one."""

from collections.abc import Sequence

from dpp.spec import Category

_NAMES = """
person, bicycle, car, motorcycle, airplane, bus, train, truck, boat, traffic light, fire hydrant, -,
stop sign, parking meter, bench, bird, cat, dog, horse, sheep, cow, elephant, bear, zebra, giraffe, -,
backpack, umbrella, -, -, handbag, tie, suitcase, frisbee, skis, snowboard, sports ball, kite,
baseball bat, baseball glove, skateboard, surfboard, tennis racket, bottle, -, wine glass, cup, fork,
knife, spoon, bowl, banana, apple, sandwich, orange, broccoli, carrot, hot dog, pizza, donut, cake,
chair, couch, potted plant, bed, -, dining table, -, -, toilet, -, tv, laptop, mouse, remote, keyboard,
cell phone, microwave, oven, toaster, sink, refrigerator, -, book, clock, vase, scissors, teddy bear,
hair drier, toothbrush
"""

COCO_CLASSES = tuple(
    Category(id=category_id, name=name)
    for category_id, name in enumerate(map(str.strip, _NAMES.split(",")), 1)
    if name != "-"
)
# The published D-FINE and RT-DETR models spell six of the classes as Darknet does.
_DARKNET_SPELLINGS = {
    "motorbike": "motorcycle",
    "aeroplane": "airplane",
    "sofa": "couch",
    "pottedplant": "potted plant",
    "diningtable": "dining table",
    "tvmonitor": "tv",
}


def create_categories(names: Sequence[str]) -> tuple[Category, ...]:
    """Return COCO's categories if `names` are its 80 classes in order. Otherwise ids are the indices."""
    if [_DARKNET_SPELLINGS.get(name, name) for name in names] == [item.name for item in COCO_CLASSES]:
        return COCO_CLASSES
    return tuple(Category(id=label, name=name) for label, name in enumerate(names))
