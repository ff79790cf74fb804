"""The complete configuration of a training run, and `--set` overrides of its settings."""

import difflib
from collections.abc import Mapping
from typing import Any, Self

from pydantic import ValidationError, field_validator

from dpp.errors import DppError, format_validation_error
from dpp.models.registry import parse_architecture
from dpp.spec import ModelSpec, Settings
from dpp.training.recipe import Recipe


class RunConfig(Settings):
    model: ModelSpec
    recipe: Recipe

    _parse_architecture = field_validator("model")(parse_architecture)

    def get_sections(self) -> dict[str, Settings]:
        return {
            "preprocessing": self.model.preprocessing,
            "architecture": self.model.architecture,
            "routing": self.model.routing,
            "recipe": self.recipe,
        }

    def get_settings(self) -> dict[str, Any]:
        """Return the value of every setting. Names are unique across the sections."""
        sections = self.get_sections().values()
        return {
            name: value
            for section in sections
            for name, value in section
            if name not in section.internal_fields
        }

    def with_settings(self, settings: Mapping[str, Any]) -> Self:
        """Return a copy with `settings` changed. `size` stands for both `short_side` and `long_side`."""
        settings, names = dict(settings), [*self.get_settings(), "size"]
        for name in settings:
            if name not in names:
                candidates = difflib.get_close_matches(name, names, n=3)
                hint = f"did you mean {', '.join(candidates)}? " if candidates else ""
                raise DppError(
                    f"There is no setting {name!r} for this model; {hint}`dpp settings` lists them."
                )
        if "size" in settings:
            settings = {"short_side": settings["size"], "long_side": settings["size"], **settings}
        try:
            sections = {
                section_name: section.model_validate(
                    {name: settings.get(name, value) for name, value in section}
                )
                for section_name, section in self.get_sections().items()
            }
        except ValidationError as error:
            raise DppError(f"Bad setting: {format_validation_error(error)}") from error
        recipe = sections.pop("recipe")
        return self.with_model(**sections).model_copy(update={"recipe": recipe})

    def with_model(self, **fields: Any) -> Self:
        return self.model_copy(update={"model": self.model.model_copy(update=fields)})

    def with_architecture(self, **fields: Any) -> Self:
        return self.with_model(architecture=self.model.architecture.model_copy(update=fields))
