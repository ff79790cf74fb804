"""RT-DETR as a model family. It has no preset: training starts from a model, with `--from`."""

from collections.abc import Set
from pathlib import Path
from typing import TYPE_CHECKING, override

from dpp.checkpoints.coco_classes import create_categories
from dpp.models.family import ModelFamily
from dpp.models.rt_detr.config import LabelConfig, ProcessorConfig, RtDetrArchitecture, TransformersConfig
from dpp.spec import ModelSpec, Routing
from dpp.training.run_config import RunConfig

if TYPE_CHECKING:
    from dpp.models.factory import Model
    from dpp.models.rt_detr.model import RtDetr


class RtDetrFamily(ModelFamily[RtDetrArchitecture]):
    config_class = RtDetrArchitecture
    transformers_model_types = frozenset({"rt_detr", "rt_detr_v2"})

    def get_model_class(self) -> type[RtDetr]:
        from dpp.models.rt_detr.model import RtDetr

        return RtDetr

    @override
    def create_model(self, spec: ModelSpec, pretrained: bool) -> Model:
        from dpp.models.rt_detr.loading import create_transformers_model

        architecture = self.get_architecture(spec)
        source = create_transformers_model(architecture.transformers_config, len(spec.classes))
        return self.get_model_class()(source, architecture.proposals, spec.routing)

    @override
    def import_pretrained(self, directory: Path) -> tuple[ModelSpec, Model]:
        from dpp.models.rt_detr.loading import load_transformers_model

        config_json, processor_path = (
            (directory / "config.json").read_bytes(),
            directory / "preprocessor_config.json",
        )
        config = TransformersConfig.model_validate_json(config_json)
        processor = ProcessorConfig.model_validate_json(
            processor_path.read_bytes() if processor_path.exists() else "{}"
        )
        labels = LabelConfig.model_validate_json(config_json).id2label
        spec = ModelSpec(
            architecture=self.config_class(proposals=config.num_queries, transformers_config=config),
            routing=Routing(selector_stages=()),
            preprocessing=processor.to_preprocessing(),
            classes=create_categories([labels.get(label, f"LABEL_{label}") for label in range(len(labels))]),
        )
        source = load_transformers_model(directory, config, len(labels))
        return spec, self.get_model_class()(source, config.num_queries, spec.routing).eval()

    @override
    def create_fine_tuning_config(self, spec: ModelSpec, frozen_detector: bool) -> RunConfig:
        # The published scores estimate IoU, as quality focal loss teaches.
        return (
            super().create_fine_tuning_config(spec, frozen_detector).with_settings({"class_loss": "quality"})
        )

    @override
    def get_default_routing(self, spec: ModelSpec, stage_count: int) -> Routing:
        return Routing(selector_stages=tuple(range(stage_count)), selector_width=64, selector_cues=True)

    @override
    def get_unsupported_settings(self, config: RunConfig) -> Set[str]:
        return super().get_unsupported_settings(config) | {"pretrained", "frozen_norms"}
