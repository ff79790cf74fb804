"""Validating during a run, and saving the best model."""

import copy
from pathlib import Path
from statistics import fmean

import torch

from dpp.cluster import Cluster
from dpp.console import log_message
from dpp.data.dataset import Dataset
from dpp.evaluation.classes import create_label_map
from dpp.evaluation.evaluate import evaluate_samples
from dpp.evaluation.result import Evaluation
from dpp.inference.detector import Detector, load
from dpp.inference.engines.loading import prepare_for_inference
from dpp.inference.engines.torch_engine import TorchEngine
from dpp.models.factory import Model
from dpp.spec import ModelSpec
from dpp.training.run_directory import RunDirectory
from dpp.training.trainer_state import TrainerState


class Validator:
    def __init__(
        self,
        spec: ModelSpec,
        dataset: Dataset,
        directory: RunDirectory,
        state: TrainerState,
        device: torch.device,
        cluster: Cluster,
    ) -> None:
        self.spec, self.dataset = spec, dataset
        # Only consecutive images of one shape share a batch.
        self.samples = sorted(dataset.split("val"), key=lambda sample: (sample.width, sample.height))
        self.directory, self.state, self.device, self.cluster = directory, state, device, cluster

    def validate_start(self, path: Path) -> Evaluation | None:
        """Score the model in `path` as it is, unless it knows no class of the validation objects."""
        detector, classes = load(path, "torch", str(self.device)), self.dataset.classes
        known_labels = set(create_label_map(detector.classes, classes).tolist())
        known_labels &= {label for sample in self.samples for label in sample.labels[sample.counted].tolist()}
        if not known_labels:
            return None
        evaluation = self._evaluate(detector, None)
        names = [classes[label].name for label in sorted(known_labels)]
        self.state.start_class_ap = {name: evaluation.class_ap[name] or 0.0 for name in names}
        log_message(
            f"The starting model's validation AP is {fmean(self.state.start_class_ap.values()):.1f}, "
            f"on the {len(names)} of {len(classes)} classes that it knows and that have validation objects."
        )
        return evaluation

    def validate_model(self, model: Model, is_routed: bool) -> Evaluation:
        inference_model = prepare_for_inference(copy.deepcopy(model).eval(), self.device)
        detector = Detector(self.spec, TorchEngine(inference_model, self.spec.preprocessing, self.device))
        evaluation = self._evaluate(detector, None if is_routed else 1.0)
        # Long runs on small data sets overfit. A routed model outranks every dense one.
        if (rank := [is_routed, evaluation.ap]) >= self.state.best:
            self._save_best_model(model, is_routed, evaluation.best_threshold)
            self.state.best, self.state.best_step = rank, self.state.step
            self.state.best_class_ap = evaluation.class_ap
        return evaluation

    def _evaluate(self, detector: Detector, budget: float | None) -> Evaluation:
        evaluation = evaluate_samples(detector, self.dataset, self.samples, budget, cluster=self.cluster)
        if errors := evaluation.unreadable_images:
            self.samples = [sample for sample in self.samples if str(sample.path) not in errors]
            for message in errors.values():
                log_message(f"Skipping a validation image: {message}")
        return evaluation

    def _save_best_model(self, model: Model, is_routed: bool, threshold: float) -> None:
        spec, tensors = self.spec.model_copy(update={"threshold": threshold}), model.get_stored_state()
        if not is_routed:  # the selectors are not trained yet, so the file holds a dense model
            routing = spec.routing.model_copy(update={"selector_stages": ()})
            spec = spec.model_copy(update={"routing": routing})
            tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith("selectors.")}
        self.directory.save_model(spec, tensors)

    def log_summary(self) -> None:
        state = self.state
        log_message(f"Kept the model of step {state.best_step}, whose validation AP is {state.best[1]:.1f}.")
        if not state.start_class_ap:
            return
        start_ap = round(fmean(state.start_class_ap.values()), 1)
        final_ap = round(fmean(state.best_class_ap[name] or 0.0 for name in state.start_class_ap), 1)
        comparison = f"validation AP on the classes of both went from {start_ap} to {final_ap}"
        if final_ap < start_ap:
            log_message(
                f"Warning: the result is worse than the starting model: {comparison}. "
                "Keep using that model, or train for longer or with a lower learning_rate."
            )
        else:
            log_message(f"Compared with the starting model, {comparison}.")
