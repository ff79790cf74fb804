"""DETR as a model family."""

from collections.abc import Set
from typing import TYPE_CHECKING, override

from dpp.checkpoints.coco_classes import COCO_CLASSES
from dpp.models.detr.config import DetrArchitecture
from dpp.models.family import ModelFamily
from dpp.spec import ModelSpec, Preprocessing, Routing
from dpp.training.recipe import Recipe
from dpp.training.run_config import RunConfig

if TYPE_CHECKING:
    from dpp.models.factory import Model

DETR = RunConfig(
    model=ModelSpec(
        architecture=DetrArchitecture(),
        routing=Routing(selector_stages=(1, 2, 3, 4, 5), selector_cues=True),
        preprocessing=Preprocessing(resize="transformers", pad_multiple=1),
        classes=COCO_CLASSES,
    ),
    recipe=Recipe(
        epochs=4,
        validations=0,
        frozen_detector=True,
        batch_size=1,
        augmentation="none",
        learning_rate=1e-3,
        schedule="linear",
        warmup_share=0.03,
        weight_decay=0.05,
        average_share=0.1,
        t_min=9.5,
        lam=1,
        iou_loss_weight=0.2,
        ranking_weight=10,
        taper_target=True,
        detach_selectors=True,
    ),
)

PRESETS = {"detr-r50": DETR}


class DetrFamily(ModelFamily[DetrArchitecture]):
    config_class = DetrArchitecture
    presets = PRESETS

    @override
    def create_model(self, spec: ModelSpec, pretrained: bool) -> Model:
        from dpp.models.detr.model import Detr

        return Detr.from_spec(self.get_architecture(spec), spec.routing, spec.classes)

    @override
    def create_fine_tuning_config(self, spec: ModelSpec, frozen_detector: bool) -> RunConfig:
        config = super().create_fine_tuning_config(spec, frozen_detector)
        return config if frozen_detector else config.with_architecture(fine_tuned=True)

    @override
    def get_unsupported_settings(self, config: RunConfig) -> Set[str]:
        return super().get_unsupported_settings(config) | {"pretrained", "frozen_norms"}
