"""The interface between a kind of detector and the commands that train, evaluate, export and load it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence, Set
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from dpp.spec import Architecture, ModelSpec, Routing
from dpp.training.recipe import Recipe
from dpp.training.run_config import RunConfig

if TYPE_CHECKING:
    from dpp.data.dataset import Dataset
    from dpp.models.factory import Model

# For a large, accurate detector: a low learning rate, and a lower one for the backbone.
FINE_TUNING_RECIPE = Recipe(
    minutes=20,
    dense_share=0.25,
    batch_size=2,
    gpu_batch_size=8,
    learning_rate=1e-4,
    classifier_rate_factor=20,  # new classes have the most to learn
    trunk_rate_factor=0.1,
    selector_rate_factor=10,
    routed_rate_factor=1,
    optimiser="muon",
    schedule="linear",
    warmup_share=0.03,
    average_share=0.04,
    refinement_weight=3,
    detach_selectors=True,
    ranking_weight=10,
    budget_share=0.25,
)


class ModelFamily[Config: Architecture](ABC):
    """Register a subclass in the entry point group `dpp.families`, by the name in `Config.family`."""

    config_class: type[Config]
    presets: Mapping[str, RunConfig] = MappingProxyType({})
    # The `model_type` values of the `save_pretrained` directories that `import_pretrained` reads.
    transformers_model_types: Set[str] = frozenset()

    @abstractmethod
    def create_model(self, spec: ModelSpec, pretrained: bool) -> Model:
        """Create the detector. With `pretrained`, load the backbone's published weights."""

    def infer_settings(self, dataset: Dataset, config: RunConfig, given: Set[str]) -> Mapping[str, Any]:
        """Return settings that suit `dataset`. The user's own, which `config` includes, take precedence."""
        return {}

    def create_fine_tuning_config(self, spec: ModelSpec, frozen_detector: bool) -> RunConfig:
        """Return the defaults of `--from` for the model `spec`."""
        return RunConfig(model=spec, recipe=FINE_TUNING_RECIPE)

    def get_default_routing(self, spec: ModelSpec, stage_count: int) -> Routing:
        """Return the selectors that `--from` adds to a dense model."""
        return Routing(selector_stages=tuple(range(1, stage_count, 2)), selector_cues=True)

    def get_pretrained_detector(self, config: RunConfig) -> str | None:
        """Return the name of the model that `pretrained_detector` starts from, if `config` has one."""
        return None

    def initialize_new_modules(self, model: Model, names: Sequence[str]) -> Sequence[str]:
        """Initialize the modules `names`, which the starting model lacks. Return those that stay random."""
        return names

    def get_unsupported_settings(self, config: RunConfig) -> Set[str]:
        """Return the settings that have no effect on this model. Changing one is refused."""
        return {
            "pretrained_detector",
            "frozen_stride",
            "trunk_rate_limit",
            "cell_loss_weight",
            "early_head_share",
            "source_scale",
        }

    def import_pretrained(self, directory: Path) -> tuple[ModelSpec, Model]:
        """Load a directory that transformers' `save_pretrained` wrote."""
        raise NotImplementedError

    def get_architecture(self, spec: ModelSpec) -> Config:
        """Return `spec.architecture` as this family's `config_class`."""
        return self.config_class.model_validate(spec.architecture.model_dump())
