"""Sparse R-CNN and nano as a model family."""

from collections.abc import Mapping, Sequence, Set
from typing import TYPE_CHECKING, Any, override

from dpp.models.family import ModelFamily
from dpp.models.sparse_rcnn.config import SparseRcnnArchitecture
from dpp.models.sparse_rcnn.presets import NANO, PRESETS
from dpp.spec import ModelSpec, Routing
from dpp.training.run_config import RunConfig

if TYPE_CHECKING:
    from dpp.data.dataset import Dataset
    from dpp.models.factory import Model


class SparseRcnnFamily(ModelFamily[SparseRcnnArchitecture]):
    config_class = SparseRcnnArchitecture
    presets = PRESETS

    @override
    def create_model(self, spec: ModelSpec, pretrained: bool) -> Model:
        from dpp.models.sparse_rcnn.crop_model import SparseRcnnWithCrops
        from dpp.models.sparse_rcnn.model import SparseRcnn

        model_class = SparseRcnnWithCrops if spec.preprocessing.source_scale else SparseRcnn
        return model_class(self.get_architecture(spec), spec.routing, len(spec.classes), pretrained)

    @override
    def infer_settings(self, dataset: Dataset, config: RunConfig, given: Set[str]) -> Mapping[str, Any]:
        from dpp.training.auto_config import infer_settings

        # The rules were tuned for nano's pyramid. base and the paper's models keep their stated sizes.
        is_nano = (
            self._has_image_proposals(config.model)
            and self.get_architecture(config.model).pyramid == "lateral"
        )
        if not is_nano:
            return {}
        size = config.model.preprocessing.long_side if given & {"size", "long_side"} else None
        allows_windows = "window_size" not in given or config.recipe.window_size is not None
        settings: dict[str, Any] = infer_settings(dataset.split("train"), size, allows_windows)
        if "window_size" in settings and not given & {"stages", "selector_stages"}:
            # On the data sets that get windows, a second stage adds at most 0.5 AP, for a tenth of the time.
            settings |= {"stages": 1, "selector_stages": config.model.routing.selector_stages[:1]}
        return settings

    @override
    def create_fine_tuning_config(self, spec: ModelSpec, frozen_detector: bool) -> RunConfig:
        if self._has_image_proposals(spec):
            return RunConfig(model=spec, recipe=NANO.recipe)
        return (
            super()
            .create_fine_tuning_config(spec, frozen_detector)
            .with_settings({"frozen_stride": 8, "trunk_rate_limit": 0.008})
        )

    @override
    def get_default_routing(self, spec: ModelSpec, stage_count: int) -> Routing:
        if self._has_image_proposals(spec):
            return NANO.model.routing.model_copy(
                update={"selector_stages": tuple(range(self.get_architecture(spec).stages))}
            )
        return super().get_default_routing(spec, stage_count)

    @override
    def get_pretrained_detector(self, config: RunConfig) -> str | None:
        # Other weights of the same timm architecture would fit, but are not what `trunk` asks for.
        has_nano_backbone = (
            self.get_architecture(config.model).trunk == self.get_architecture(NANO.model).trunk
        )
        return "nano-coco" if has_nano_backbone else None

    @override
    def initialize_new_modules(self, model: Model, names: Sequence[str]) -> Sequence[str]:
        from dpp.models.sparse_rcnn.crop_model import SparseRcnnWithCrops

        if isinstance(model, SparseRcnnWithCrops) and "crop_stage" in names:
            model.initialize_crop_stage()
        return [name for name in names if name != "crop_stage"]

    @override
    def get_unsupported_settings(self, config: RunConfig) -> Set[str]:
        if self._has_image_proposals(config.model):
            return set()
        return {"pretrained_detector", "cell_loss_weight", "early_head_share"}

    def _has_image_proposals(self, spec: ModelSpec) -> bool:
        return self.get_architecture(spec).proposal_source == "image"
