"""D-FINE as a model family."""

from typing import TYPE_CHECKING, override

from dpp.models.rt_detr.config import RtDetrArchitecture
from dpp.models.rt_detr.family import RtDetrFamily

if TYPE_CHECKING:
    from dpp.models.dfine.model import DFine


class DFineArchitecture(RtDetrArchitecture):
    family: str = "dfine"


class DFineFamily(RtDetrFamily):
    config_class = DFineArchitecture
    transformers_model_types = frozenset({"d_fine"})

    @override
    def get_model_class(self) -> type[DFine]:
        from dpp.models.dfine.model import DFine

        return DFine
