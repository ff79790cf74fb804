"""Named configurations, which the model families supply."""

from dpp.errors import DppError
from dpp.models.registry import iterate_families
from dpp.training.run_config import RunConfig

DEFAULT_PRESET = "nano"


def get_preset_names() -> list[str]:
    return [name for family in iterate_families() for name in family.presets]


def get_preset(name: str) -> RunConfig:
    for family in iterate_families():
        if name in family.presets:
            return family.presets[name]
    raise DppError(
        f"There is no preset {name!r}; choose from {', '.join(get_preset_names())}. For a model, use --from."
    )
