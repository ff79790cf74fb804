"""A run's configuration and initial weights, from a preset or a model, the data and the user's settings."""

from collections.abc import Mapping, Sequence, Set
from pathlib import Path
from typing import Any

import torch

from dpp.checkpoints.loader import open_model
from dpp.checkpoints.resolver import get_bundled_path
from dpp.checkpoints.transfer import TransferError, transfer_weights
from dpp.console import log_message
from dpp.data.dataset import Dataset
from dpp.errors import DppError
from dpp.evaluation.classes import create_label_map
from dpp.models.factory import Model, create_model
from dpp.models.layers.backbone import Backbone
from dpp.models.registry import get_family
from dpp.spec import Category, ModelSpec
from dpp.training.presets import DEFAULT_PRESET, get_preset
from dpp.training.run_config import RunConfig

_MAX_LISTED_CLASSES = 100

type SourceModel = tuple[ModelSpec, Model]


def initialize_run(
    preset: str | None, start: Path | None, dataset: Dataset, settings: Mapping[str, Any]
) -> tuple[RunConfig, Model]:
    """Configure a new run that fine-tunes the model file `start` or, without one, trains `preset`."""
    return (
        from_model(start, dataset, settings)
        if start
        else from_preset(preset or DEFAULT_PRESET, dataset, settings)
    )


def from_preset(name: str, dataset: Dataset, settings: Mapping[str, Any]) -> tuple[RunConfig, Model]:
    defaults = get_preset(name)
    config = _apply_settings(defaults, dataset, settings)
    # A preset with a frozen detector brings that detector's weights and classes.
    if defaults.recipe.frozen_detector and not config.recipe.frozen_detector:
        raise DppError(
            f"The {name} preset trains only selectors; to fine-tune the detector, use --from {name}"
        )
    if config.recipe.frozen_detector and not defaults.recipe.frozen_detector:
        raise DppError("frozen_detector needs a trained detector: pass one with --from")
    if not config.recipe.frozen_detector:
        config = config.with_model(classes=tuple(dataset.classes))

    if config.recipe.pretrained and config.recipe.pretrained_detector:
        try:
            return config, _start_from_pretrained_detector(config)
        except TransferError as error:
            log_message(f"Starting from the backbone's ImageNet weights alone. {error}")
    config = config.with_settings({"pretrained_detector": False})
    model = _create_initial_model(config, None)
    if normalization := _get_backbone_normalization(config, model, settings):
        log_message(f"Chosen for the backbone's weights: {_format_settings(normalization)}")
        config = config.with_settings(normalization)
        model = _create_initial_model(config, None)
    return config, model


def from_model(path: Path, dataset: Dataset, settings: Mapping[str, Any]) -> tuple[RunConfig, Model]:
    source_spec, source_model = source = open_model(path)
    family, spec = get_family(source_spec), source_spec
    if not spec.routing.selector_stages:
        spec = spec.model_copy(update={"routing": family.get_default_routing(spec, source_model.stage_count)})
    is_frozen = family.create_fine_tuning_config(spec, False).with_settings(settings).recipe.frozen_detector
    defaults = family.create_fine_tuning_config(spec, is_frozen).with_settings({"pretrained_detector": False})
    origins = create_label_map(dataset.classes, spec.classes).tolist()
    if sorted(origins) == list(range(len(spec.classes))):
        settings = {"dense_share": 0, **settings}  # it has had its dense phase on these classes
    config = _apply_settings(defaults, dataset, settings, fixed_names={"stages"})
    if config.recipe.pretrained_detector:
        raise DppError("Give either --from or pretrained_detector=true, not both")
    if not is_frozen:
        # The threshold and the other facts about the source's training data do not carry over.
        fields = {name: getattr(config.model, name) for name in ("architecture", "routing", "preprocessing")}
        config = RunConfig(model=ModelSpec(**fields, classes=tuple(dataset.classes)), recipe=config.recipe)
        _log_class_changes(spec.classes, dataset.classes, origins)
    recipe_names = ("optimiser", "learning_rate", "augmentation", "dense_share")
    log_message(
        f"Fine-tuning with "
        f"{_format_settings({name: getattr(config.recipe, name) for name in recipe_names})}; run.json lists "
        f"every setting."
    )
    try:
        return config, _create_initial_model(config, source)
    except TransferError as error:
        raise DppError(f"--from {path} cannot change the model's shape. {error}") from error


def _apply_settings(
    defaults: RunConfig, dataset: Dataset, settings: Mapping[str, Any], fixed_names: Set[str] = frozenset()
) -> RunConfig:
    """Override `defaults` with the settings inferred from `dataset`, and those with the user's.

    Nothing is inferred for `fixed_names`.
    """
    family, config = get_family(defaults.model), defaults.with_settings(settings)
    default_values, values = defaults.get_settings(), config.get_settings()
    for name in sorted(family.get_unsupported_settings(config) & settings.keys()):
        if values[name] != default_values[name]:
            raise DppError(
                f"{name}={settings[name]} would have no effect on this {config.model.architecture.family} "
                f"model; remove that setting"
            )
    if config.recipe.frozen_detector:
        return config
    given = settings.keys() | fixed_names
    suggested = family.infer_settings(dataset, config, given)
    inferred = {name: value for name, value in suggested.items() if name not in given}
    if inferred:
        log_message(f"Chosen from the data: {_format_settings(inferred)}")
    return defaults.with_settings({**inferred, **settings})


def _start_from_pretrained_detector(config: RunConfig) -> Model:
    name = get_family(config.model).get_pretrained_detector(config)
    if name is None:
        raise TransferError("No pretrained detector has this backbone.")
    source_spec, _ = source = open_model(get_bundled_path(name))
    model, classes = _create_initial_model(config, source), config.model.classes
    known_count = (create_label_map(classes, source_spec.classes) >= 0).sum()
    log_message(
        f"Starting from {name}, which has {known_count} of these {len(classes)} classes. "
        "For ImageNet weights alone, add --set pretrained_detector=false."
    )
    return model


def _create_initial_model(config: RunConfig, source: SourceModel | None) -> Model:
    torch.default_generator.manual_seed(config.recipe.seed)
    if source is None:
        return create_model(config.model, config.recipe.pretrained)
    (source_spec, source_model), model = source, create_model(config.model)
    origins = create_label_map(config.model.classes, source_spec.classes).tolist()
    new_modules = transfer_weights(source_model, model, origins)
    if random_modules := get_family(config.model).initialize_new_modules(model, new_modules):
        log_message(f"Initialized at random: {', '.join(random_modules)}")
    return model


def _get_backbone_normalization(
    config: RunConfig, model: Model, settings: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the mean and std of the backbone's weights, where they differ and the user gave none."""
    backbones = [module for module in model.get_backbones() if isinstance(module, Backbone)]
    if not (backbones and config.recipe.pretrained):
        return {}
    values = config.get_settings()
    normalization = backbones[0].get_normalization().items()
    return {name: value for name, value in normalization if name not in settings and value != values[name]}


def _log_class_changes(
    source_classes: Sequence[Category], classes: Sequence[Category], origins: Sequence[int]
) -> None:
    kept_labels = set(origins)
    groups = {
        "kept": [category.name for category, origin in zip(classes, origins, strict=True) if origin >= 0],
        "added": [category.name for category, origin in zip(classes, origins, strict=True) if origin < 0],
        "dropped": [
            category.name for label, category in enumerate(source_classes) if label not in kept_labels
        ],
    }
    for change, names in groups.items():
        listed = ", ".join(names[:_MAX_LISTED_CLASSES]) + ", …" * (len(names) > _MAX_LISTED_CLASSES)
        log_message(f"Classes {change} ({len(names)}): {listed or 'none'}")


def _format_settings(settings: Mapping[str, Any]) -> str:
    return ", ".join(
        f"{name}={list(value) if isinstance(value, tuple) else value}" for name, value in settings.items()
    )
