"""The metadata of a model file: architecture, routing, preprocessing, classes. Needs no PyTorch."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SerializeAsAny,
    ValidationError,
    field_validator,
)

from dpp.errors import DppError, format_validation_error

METADATA_KEY = "dpp"
FORMAT_VERSION = 2
DEFAULT_THRESHOLD = 0.5

Width = Annotated[int, Field(ge=1, le=8192)]
Side = Annotated[int, Field(ge=32, le=4096)]


class Settings(BaseModel):
    """A group of settings. The docstring below a field is its description in `dpp settings`."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)
    # Fields that are stored, but that `--set` cannot change.
    internal_fields: ClassVar[frozenset[str]] = frozenset()


class Architecture(Settings):
    """The base class of each family's configuration."""

    family: str

    internal_fields = frozenset({"family"})


class OpaqueArchitecture(Architecture):
    """A stored configuration, before its family has validated it. Inference never needs more."""

    model_config = ConfigDict(extra="allow")


class Routing(Settings):
    selector: str = "mlp"
    """The registered name of the selector: mlp, released (the authors' design), or a plug-in's."""
    selector_stages: tuple[NonNegativeInt, ...] = (1, 3, 5)
    """The stages, counted from 0, that have a selector. [] trains a dense model."""
    selector_width: int = Field(128, ge=2, le=2048)
    """The selector's hidden width."""
    selector_cues: bool = False
    """Also give the selector each proposal's score and rank, and the expected object count."""
    selection_loss: str = "paper"
    """The registered name of the loss that trains the selectors: paper, or a plug-in's."""
    budget_taper: bool = True
    """Under a budget, give g0 to fewer proposals at each later stage."""


class Preprocessing(Settings):
    short_side: Side = 800
    """The input's short side in pixels, unless long_side would be exceeded. `size` sets both sides."""
    long_side: Side = 1333
    """The maximum long side of the input in pixels."""
    resize: Literal["pillow", "transformers", "stretch"] = "pillow"
    """Whose rounding keeps the aspect ratio; stretch resizes to width long_side and height short_side."""
    reducing_gap: float = Field(3.0, ge=1, le=100)
    """Pillow first averages blocks, down to this multiple of the size. 1 is fastest; 100 is exact."""
    mean: tuple[float, float, float] = (123.675, 116.28, 103.53)
    """Subtracted from RGB values of 0 to 255. By default, that of the backbone's weights."""
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (58.395, 57.12, 57.375)
    """Divides the RGB values after mean is subtracted. By default, that of the backbone's weights."""
    pad_multiple: int = Field(32, ge=1, le=128)
    """The input is padded at the bottom and the right to a multiple of this."""
    source_scale: int | None = Field(None, ge=2, le=8)
    """The model also reads the image at up to this multiple of its input size."""


class Category(Settings):
    id: int
    name: str


class ModelSpec(Settings):
    format_version: int = FORMAT_VERSION
    architecture: SerializeAsAny[Architecture]
    routing: Routing = Routing()
    preprocessing: Preprocessing = Preprocessing()
    classes: tuple[Category, ...] = ()
    threshold: float = Field(DEFAULT_THRESHOLD, ge=0, le=1)
    # Opaque keys of the training images that were held out for validation.
    holdout: tuple[str, ...] = Field((), repr=False)
    # The 90th percentile of the training images' long side, in source pixels. Tiles are never smaller.
    training_image_side: PositiveInt | None = None

    @field_validator("format_version")
    @classmethod
    def _upgrade_format_version(cls, version: int) -> int:
        # Format 2 only adds fields with defaults, so a valid format 1 is a valid format 2.
        if not 1 <= version <= FORMAT_VERSION:
            raise ValueError(f"expected 1 to {FORMAT_VERSION}")
        return FORMAT_VERSION

    @field_validator("architecture", mode="before")
    @classmethod
    def _keep_family_fields(cls, value: Any) -> Any:
        return OpaqueArchitecture.model_validate(value) if isinstance(value, Mapping) else value

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str] | None, file: object) -> Self:
        if not metadata or METADATA_KEY not in metadata:
            raise DppError(f"{file} is not a dpp model: it does not describe its architecture")
        try:
            return cls.model_validate_json(metadata[METADATA_KEY])
        except ValidationError as error:
            if any(detail["loc"] == ("format_version",) for detail in error.errors()):
                raise DppError(f"{file} was written by a newer dpp; upgrade dpp to open it") from error
            raise DppError(f"{file} has invalid metadata: {format_validation_error(error)}") from error

    def to_metadata(self) -> dict[str, str]:
        return {METADATA_KEY: self.model_dump_json()}
