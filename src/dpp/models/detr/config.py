"""The configuration of DETR."""

from typing import Literal

from dpp.spec import Architecture

# The bundled selectors were trained on the embeddings of exactly these weights.
REVISION = "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b"


class DetrArchitecture(Architecture):
    family: Literal["detr"] = "detr"
    repository: Literal["facebook/detr-resnet-50"] = "facebook/detr-resnet-50"
    # Whether the model file holds every weight and its own classifier, or only the selectors.
    fine_tuned: bool = False

    internal_fields = frozenset({"family", "repository", "fine_tuned"})
