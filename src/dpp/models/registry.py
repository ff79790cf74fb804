"""The model families by name. A family's package is imported only when it is used."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from dpp.registry import Registry
from dpp.spec import ModelSpec, OpaqueArchitecture

if TYPE_CHECKING:
    from dpp.models.family import ModelFamily

_BUILTIN_FAMILIES = {
    "sparse-rcnn": "dpp.models.sparse_rcnn.family:SparseRcnnFamily",
    "detr": "dpp.models.detr.family:DetrFamily",
    "rt-detr": "dpp.models.rt_detr.family:RtDetrFamily",
    "dfine": "dpp.models.dfine.family:DFineFamily",
}
FAMILIES: Registry[type[ModelFamily[Any]]] = Registry("dpp.families", _BUILTIN_FAMILIES, "model family")


def get_family(spec: ModelSpec) -> ModelFamily[Any]:
    return FAMILIES.get(spec.architecture.family)()


def iterate_families() -> Iterator[ModelFamily[Any]]:
    """Yield the built-in families, then the plug-ins, importing each only when it is reached."""
    return (FAMILIES.get(name)() for name in dict.fromkeys([*_BUILTIN_FAMILIES, *FAMILIES.get_names()]))


def parse_architecture(spec: ModelSpec) -> ModelSpec:
    """Return `spec` with a stored architecture validated by its family. Raises pydantic's ValidationError."""
    if not isinstance(spec.architecture, OpaqueArchitecture):
        return spec
    architecture = get_family(spec).config_class.model_validate(spec.architecture.model_dump())
    return spec.model_copy(update={"architecture": architecture})
