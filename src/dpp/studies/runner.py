"""Measuring a model under several routing policies on one split, with the uncertainty of the differences."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from dpp.console import iterate_with_progress
from dpp.data.dataset import Dataset, Sample
from dpp.data.frames import Frame
from dpp.evaluation.classes import ClassMapping, create_class_mappings
from dpp.evaluation.matching import Values
from dpp.evaluation.metrics import average_classes, compute_margin, resample_class_ap
from dpp.evaluation.result import Evaluation
from dpp.evaluation.scoring import Observation, score_observations, validate_samples
from dpp.inference.detections import Detections
from dpp.inference.detector import Detector
from dpp.inference.engines.base import Engine, EngineOutput
from dpp.inference.engines.inference_model import InferenceModel
from dpp.inference.engines.loading import load_for_inference
from dpp.inference.predictor import Predictor
from dpp.routing.policy import Adaptive, Policy


class PolicyEngine(Engine):
    """An engine that routes by `policy`, and encodes each input once until `features` is cleared."""

    def __init__(self, model: InferenceModel, device: torch.device) -> None:
        self.model, self.device = model, device
        self.needs_source_images = model.model.needs_source_images
        self.policy: Policy = Adaptive()
        self.features: dict[bytes, tuple[tuple[Any, ...], float]] = {}  # with the seconds that they took
        self.seconds = 0.0  # accumulates, as if nothing were cached
        self.min_budget = 0.0  # for the last input

    @torch.inference_mode()
    def __call__(
        self, images: NDArray[np.uint8], budget: float | None, source_images: NDArray[np.uint8] | None = None
    ) -> EngineOutput:
        if (key := images.tobytes()) not in self.features:
            start_time = self._read_clock()
            features = self.model.encode(
                torch.tensor(images, device=self.device),
                source_images=None
                if source_images is None
                else torch.tensor(source_images, device=self.device),
            )
            self.features[key] = features, self._read_clock() - start_time
        (context, sizes), encode_seconds = self.features[key]
        start_time = self._read_clock()
        outputs = EngineOutput(*(part.cpu().numpy() for part in self.model.head(context, sizes, self.policy)))
        self.seconds += encode_seconds + self._read_clock() - start_time
        self.min_budget = float(outputs.budget_floor[0])
        return outputs

    def _read_clock(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return time.perf_counter()


class EvaluatedModel(NamedTuple):
    engine: PolicyEngine
    predictor: Predictor
    mapping: ClassMapping
    threshold: float


class TimedDetections(NamedTuple):
    detections: Detections
    seconds: float  # features and head


class ResampledEvaluation(NamedTuple):
    evaluation: Evaluation
    resampled_ap: Values

    def compute_margin(self, reference: ResampledEvaluation) -> float | None:
        """The 95% bootstrap margin of the difference in AP."""
        return compute_margin(self.resampled_ap - reference.resampled_ap)


@dataclass(frozen=True)
class StudyRunner:
    dataset: Dataset
    samples: Sequence[Sample]
    device: torch.device
    resample_count: int
    size: int | None
    tiles: str

    def load_model(self, path: Path) -> EvaluatedModel:
        validate_samples(self.samples)
        spec, model = load_for_inference(path, self.device)
        engine = PolicyEngine(InferenceModel(model, spec.preprocessing), self.device)
        predictor = Detector(spec, engine).create_predictor(0, size=self.size, tiles=self.tiles)
        (mapping,) = create_class_mappings(self.dataset.classes, [spec.classes])
        return EvaluatedModel(engine, predictor, mapping, spec.threshold)

    def run_split[Key](
        self, model: EvaluatedModel, policies: Mapping[Key, Policy]
    ) -> Iterator[tuple[Sample, dict[Key, TimedDetections]]]:
        torch.manual_seed(0)
        for sample in iterate_with_progress(self.samples, "Measuring", len(self.samples)):
            yield sample, self.run_sample(model, sample, policies)

    def run_sample[Key](
        self, model: EvaluatedModel, sample: Sample, policies: Mapping[Key, Policy]
    ) -> dict[Key, TimedDetections]:
        """The image's features are computed once, and every policy's head runs on them."""
        frame, engine, results = Frame.from_path(sample.path), model.engine, {}
        engine.features.clear()
        for key, policy in policies.items():
            engine.policy, engine.seconds = policy, 0.0
            (detections,) = model.predictor.predict([frame])
            results[key] = TimedDetections(detections, engine.seconds)
        return results

    def score_observations(
        self, model: EvaluatedModel, observations: Sequence[Observation]
    ) -> ResampledEvaluation:
        scored = score_observations(self.samples, observations, model.mapping, model.threshold)
        resampled = resample_class_ap(scored.analysis.matches, self.resample_count)
        return ResampledEvaluation(scored.evaluation, average_classes(resampled))
