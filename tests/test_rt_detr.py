"""D-FINE and RT-DETR against transformers' own classes, with seeded weights."""

import json
import shutil
from functools import cache

import numpy as np
import pytest
import torch
from conftest import ROOT, load_converted
from PIL import Image
from safetensors.torch import load_file, save_file
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist
from seeded_models import TINY_CONFIGS, save_seeded_model
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoImageProcessor, AutoModelForObjectDetection

import dpp
from dpp import DppError
from dpp.checkpoints.coco_classes import COCO_CLASSES
from dpp.checkpoints.loader import open_model
from dpp.checkpoints.resolver import list_model_files, resolve_model_path
from dpp.data.demo import draw_demo
from dpp.models.rt_detr import denoising, layers
from dpp.routing.operators import DYNAMIC
from dpp.routing.policy import Budgeted, Dense, Fixed
from dpp.training.losses import compute_stage_losses
from dpp.training.targets import Targets

PHOTO = Image.open(ROOT / "examples" / "coffee.jpg")
SIZE = {"height": 128, "width": 160}
VARIANTS = {
    **{name: (config, {}) for name, config in TINY_CONFIGS.items()},
    "discrete": ({**TINY_CONFIGS["rt_detr_v2"], "decoder_method": "discrete"}, {"do_normalize": True}),
    # As in dfine-n and dfine-x, the decoder's width differs from the encoder's.
    "projected": (
        {**TINY_CONFIGS["d_fine"], "d_model": 48, "reg_scale": 8.0, "anchor_image_size": [128, 160]},
        {},
    ),
}


@pytest.fixture(scope="module")
def get_directory(tmp_path_factory):
    @cache
    def create_directory(name):
        config, processor_options = VARIANTS[name]
        return save_seeded_model(tmp_path_factory.mktemp(name), config, size=SIZE, **processor_options)

    return create_directory


@pytest.fixture
def edit_directory(get_directory, tmp_path):
    def edit_json(file_name, **changes):
        directory = shutil.copytree(get_directory("d_fine"), tmp_path / "edited")
        path = directory / file_name
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))
        return directory

    return edit_json


@pytest.mark.parametrize(
    ("name", "engine"), [*((name, "torch") for name in VARIANTS), ("d_fine", "onnx"), ("rt_detr_v2", "onnx")]
)
@torch.no_grad()
def test_full_budget_equals_transformers(get_directory, name, engine):
    directory = get_directory(name)
    original = AutoModelForObjectDetection.from_pretrained(directory).eval()
    processor = AutoImageProcessor.from_pretrained(directory, backend="pil")
    detector = load_converted(directory) if engine == "onnx" else dpp.load(directory, engine="torch")
    for crop in [(0, 0, 600, 400), (150, 0, 371, 400), (0, 90, 600, 263)]:
        image = PHOTO.crop(crop)
        outputs = original(**processor(images=image, return_tensors="pt"))
        scores, labels = outputs.logits[0].sigmoid().max(1)
        centers, sides = outputs.pred_boxes[0].chunk(2, dim=1)
        boxes = torch.cat([centers - sides / 2, centers + sides / 2], dim=1).clamp(0, 1).numpy() * (
            image.size * 2
        )
        detections = detector(image, threshold=0, budget=1, tiles="off")
        assert len(detections) == (boxes[:, 2:] > boxes[:, :2]).all(1).sum() > 30
        _, indices = linear_sum_assignment(cdist(detections.boxes, boxes))
        np.testing.assert_allclose(detections.boxes, boxes[indices], atol=0.05)
        np.testing.assert_allclose(detections.scores, scores[indices], atol=1e-4)
        assert detections.category_ids.tolist() == labels[indices].tolist()
        assert scores.std() > 0.005


@pytest.mark.parametrize("name", ["d_fine", "rt_detr_v2"])
@torch.no_grad()
def test_skipped_queries_do_no_work(get_directory, name, monkeypatch):
    _, model = open_model(resolve_model_path(get_directory(name)))
    context = model.encode(torch.rand(1, 3, 128, 160), torch.tensor([[128, 160]]))
    sampled_rows, sum_weighted_rows = [], layers.sum_weighted_rows

    def record_rows(table, indices, weights):
        sampled_rows.append(len(indices) // model.head_count)
        return sum_weighted_rows(table, indices, weights)

    monkeypatch.setattr(layers, "sum_weighted_rows", record_rows)
    operators = torch.randint(
        3, (1, model.stage_count, model.proposal_count), generator=torch.Generator().manual_seed(0)
    )
    for policy in (Dense(), Fixed(operators), Budgeted(0.5)):
        sampled_rows.clear()
        with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
            output = model.run_head(context, policy)
        assert output.macs.item() == pytest.approx(counter.get_total_flops() / 2, rel=1e-6)
        assert sampled_rows == (output.operators[0] == DYNAMIC).sum(1).tolist()
    assert 0.45 < output.macs / output.dense_macs <= 0.5


def test_input_with_fewer_cells_than_queries_gives_no_duplicates(get_directory):
    detections = dpp.load(get_directory("d_fine"), engine="torch")(
        PHOTO.resize((32, 32)), threshold=1e-6, size=32
    )
    assert 0 < len(detections) == len(np.unique(detections.boxes, axis=0)) <= 4 * 4 + 2 * 2 + 1


@pytest.mark.parametrize("frozen_detector", [True, False])
def test_fine_tuning_changes_only_what_it_should(get_directory, tmp_path, frozen_detector):
    directory, data = get_directory("d_fine"), draw_demo(tmp_path / "data", images=12)
    (data / "data.yaml").write_text("names: [LABEL_2, star, LABEL_0]")
    settings = {"steps": 3, "validations": 0, "frozen_detector": frozen_detector}
    spec, model = open_model(dpp.train(data, tmp_path / "run", from_=directory, settings=settings))
    before, after = open_model(resolve_model_path(directory))[1].state_dict(), model.state_dict()
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert spec.routing.selector_stages == (0, 1, 2)
    assert len(spec.classes) == (5 if frozen_detector else 3)
    assert (
        changed == set()
        if frozen_detector
        else {"embed_cells.0.weight", "layers.2.gateway.gate.weight"} < changed
    )


def test_denoising_queries_without_noise_start_at_their_objects(get_directory, monkeypatch):
    _, model = open_model(resolve_model_path(get_directory("d_fine")))
    model.config.box_noise_scale = 0.0
    context = model.encode(torch.rand(2, 3, 128, 160), torch.tensor([[128, 160], [100, 90]]))
    targets = Targets.from_images([[[8.0, 8, 50, 60], [40, 30, 90, 90]], [[5.0, 10, 40, 50]]], [[0, 2], [1]])
    recorded = []
    monkeypatch.setattr(model, "refine", lambda stage, proposals, *_: proposals)
    monkeypatch.setattr(
        denoising, "compute_stage_losses", lambda *args: recorded.extend(args) or compute_stage_losses(*args)
    )
    denoising.compute_denoising_loss(model, model.embed_label, context, targets)
    _, boxes, objects, _, _, positive_count, _ = recorded
    assert objects[0, 0].tolist() == [0, 1, -1, -1] * 4 and positive_count == 3 * 4
    expected, labels = targets.gather(objects)
    torch.testing.assert_close(boxes[labels >= 0], expected[labels >= 0])


def test_coco_names_get_coco_ids(tmp_path):
    names = [{"couch": "sofa", "tv": "tvmonitor"}.get(item.name, item.name) for item in COCO_CLASSES]
    directory = save_seeded_model(
        tmp_path, {**TINY_CONFIGS["rt_detr"], "num_labels": 80, "id2label": dict(enumerate(names))}
    )
    assert open_model(resolve_model_path(directory))[0].classes == COCO_CLASSES


@pytest.mark.parametrize(
    ("file_name", "changes", "message"),
    [
        ("config.json", {"model_type": "yolos"}, "'yolos'; dpp imports rt_detr, rt_detr_v2, d_fine"),
        ("config.json", {"backbone_config": {"model_type": "timm_backbone"}}, "backbone_config.model_type"),
        ("config.json", {"decoder_ffn_dim": 7}, "does not fit config.json"),
        ("config.json", {"decoder_layers": 10**9}, "decoder_layers"),
        ("preprocessor_config.json", {"size": {"longest_edge": 640}}, "size.height"),
    ],
)
def test_unsupported_directory_is_refused(edit_directory, file_name, changes, message):
    with pytest.raises(DppError, match=message):
        dpp.load(edit_directory(file_name, **changes), engine="torch")


def test_missing_tensor_is_refused(edit_directory):
    path = edit_directory("config.json") / "model.safetensors"
    tensors = {name: tensor for name, tensor in load_file(path).items() if "enc_score_head" not in name}
    save_file(tensors, path.with_name("new"))
    path.with_name("new").replace(path)
    with pytest.raises(DppError, match="enc_score_head"):
        open_model(path)


def test_configuration_cannot_select_an_attention_kernel(edit_directory):
    directory = edit_directory(
        "config.json", attn_implementation="no-such-kernel", _attn_implementation="no-such-kernel"
    )
    assert open_model(resolve_model_path(directory))[1].config._attn_implementation == "sdpa"


def test_model_files_include_the_configuration(get_directory):
    names = [path.name for path in list_model_files(resolve_model_path(get_directory("d_fine")))]
    assert names == ["model.safetensors", "config.json", "preprocessor_config.json"]
