import json
from typing import Annotated

from typer import Argument


def settings(
    preset: Annotated[str, Argument(help="The preset whose settings and values to list.")] = "nano",
) -> None:
    """List the settings that `dpp train --set` accepts, with a preset's values."""
    from dpp.models.registry import get_family
    from dpp.training.presets import get_preset

    config = get_preset(preset)
    values, unsupported = config.get_settings(), get_family(config.model).get_unsupported_settings(config)
    for section_name, section in config.get_sections().items():
        print(f"[{section_name}]")
        for name, field in type(section).model_fields.items():
            if name in values and name not in unsupported:
                print(
                    f"{name}={json.dumps(values[name], separators=(',', ':'))}\n    {field.description or ''}"
                )
        print()
