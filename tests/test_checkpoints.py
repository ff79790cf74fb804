import json
import threading
import zlib
from collections import UserDict
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from conftest import ROOT, tiny_model
from formula_weights import create_formula_tensors
from huggingface_hub import constants
from safetensors.torch import save_file

import dpp
from dpp import DppError
from dpp.checkpoints.loader import open_model
from dpp.checkpoints.resolver import list_model_files, resolve_model_path
from dpp.checkpoints.unpickling import read_checkpoint

REFERENCE = ROOT / "tests" / "fixtures" / "reference"


def create_two_stage_tensors(case):
    tensors = create_formula_tensors(REFERENCE / f"{case}.keys.json", skip=r"head_series\.[2-5]")
    assert "head.head_series.1.linear1.bias" in tensors
    return tensors


@pytest.fixture(scope="module")
def mobilenet():
    return create_two_stage_tensors("dpp-m-mobilenet")


def save_and_open(tmp_path, content, **options):
    torch.save(content, tmp_path / "model.pth", **options)
    return open_model(tmp_path / "model.pth")


def test_architecture_is_read_from_the_tensors(tmp_path, mobilenet):
    tensors = {
        f"module.{name}": tensor[:7] if "init_" in name or "class_logits" in name else tensor
        for name, tensor in mobilenet.items()
    }
    spec, _ = save_and_open(tmp_path, tensors, _use_new_zipfile_serialization=False)
    assert (spec.architecture.proposals, spec.architecture.stages, spec.architecture.levels) == (7, 2, (4, 5))
    assert (spec.routing.selector_stages, len(spec.classes)) == ((1,), 7)


@pytest.mark.parametrize(
    ("name", "tensor", "error_kind"),
    [
        ("head.head_series.1.norm2.bias", None, "missing"),
        ("init_proposal_features.weight", None, "missing"),
        ("head.head_series.0.extra.weight", torch.zeros(1), "unexpected"),
        ("backbone.body.3.conv.2.weight", torch.zeros(1), "mismatched"),
    ],
)
def test_tensor_error_includes_its_key(tmp_path, mobilenet, name, tensor, error_kind):
    tensors = {key: value for key, value in {**mobilenet, name: tensor}.items() if value is not None}
    with pytest.raises(DppError, match=error_kind) as error:
        save_and_open(tmp_path, {"model": tensors})
    assert name in str(error.value)


class CodeRunningObject:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("zipped", [True, False])
def test_loading_runs_no_code(tmp_path, zipped):
    with pytest.raises(DppError, match=r"model\.pth"):
        save_and_open(
            tmp_path, {"model": CodeRunningObject(tmp_path / "ran")}, _use_new_zipfile_serialization=zipped
        )
    assert not (tmp_path / "ran").exists()


def test_legacy_format_keeps_views_and_dtypes_and_refuses_truncation(tmp_path):
    values, path = torch.arange(24.0), tmp_path / "legacy.pth"
    tensors = {
        "view": values[4:].view(4, 5).T,
        "shared": values,
        "parameter": torch.nn.Parameter(values.half()),
        "counter": torch.tensor(3),
        "empty": torch.zeros(0),
    }
    torch.save(tensors, path, _use_new_zipfile_serialization=False)
    torch.testing.assert_close(read_checkpoint(path), tensors, atol=0, rtol=0)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(DppError, match="corrupt"):
        read_checkpoint(path)


def rename_as_mmdetection(name):
    """The renaming of MMDetection 3.3.0, from the authors' names."""
    parts = name.split(".")
    if name.startswith("backbone.fpn_"):
        return (
            f"neck.{'lateral' if 'lateral' in name else 'fpn'}_convs.{int(parts[1][-1]) - 2}.conv.{parts[2]}"
        )
    if name.startswith("backbone."):
        group = [] if parts[2] == "stem" else [f"layer{int(parts[2][-1]) - 1}", parts[3]]
        layer, is_norm = parts[3 if parts[2] == "stem" else 4], "norm" in parts
        layer = (
            f"downsample.{int(is_norm)}"
            if layer == "shortcut"
            else layer.replace("conv", "bn" if is_norm else "conv")
        )
        return ".".join(["backbone", *group, layer, parts[-1]])
    if name.startswith("init_"):
        return "rpn_head." + name.replace("_boxes", "_bboxes")
    inner = {"norm1": "norm_in", "norm2": "norm_out", "out_layer": "fc_layer", "norm3": "fc_norm"}
    outer = {
        "self_attn": "attention.attn",
        "norm1": "attention_norm",
        "norm2": "instance_interactive_conv_norm",
        "norm3": "ffn_norm",
        "inst_interact": "instance_interactive_conv",
        "linear1": "ffn.layers.0.0",
        "linear2": "ffn.layers.1",
        "cls_module": "cls_fcs",
        "reg_module": "reg_fcs",
        "class_logits": "fc_cls",
        "bboxes_delta": "fc_reg",
    }
    return ".".join(
        ["roi_head.bbox_head", parts[2], outer[parts[3]], *(inner.get(part, part) for part in parts[4:])]
    )


@pytest.mark.parametrize("zipped", [True, False])
def test_mmdetection_gives_the_same_model(tmp_path, zipped):
    tensors = create_two_stage_tensors("sparse-rcnn-r50-100")
    _, original = save_and_open(tmp_path, tensors)
    renamed = {rename_as_mmdetection(name): tensor for name, tensor in tensors.items()}
    renamed["backbone.bn1.num_batches_tracked"] = torch.tensor(3)
    names = [f"thing {key}" for key in range(80)]
    extras = {
        "meta": {"dataset_meta": {"classes": names}},
        "message_hub": {"loss": np.ones(3), "buffer": UserDict(mean=np.mean)},
    }
    spec, model = save_and_open(
        tmp_path, {"state_dict": renamed, **extras}, _use_new_zipfile_serialization=zipped
    )
    torch.testing.assert_close(model.state_dict(), original.state_dict(), atol=0, rtol=0)
    assert [category.name for category in spec.classes] == names
    assert spec.architecture.max_log_shrink == pytest.approx(4.135, abs=1e-3)


def test_safetensors_round_trip(save):
    spec, model = tiny_model()
    stored_spec, stored = open_model(save(spec, model))
    assert stored_spec == spec
    torch.testing.assert_close(stored.state_dict(), model.state_dict(), atol=0, rtol=0)


def test_format_version_1_still_opens():
    directory = ROOT / "tests" / "fixtures" / "format-1"
    detections = dpp.load(directory, engine="torch")(directory / "shapes.jpg", threshold=0.3)
    expected = json.loads((directory / "expected.json").read_text())["detections"]
    assert detections.names == [row["name"] for row in expected] != []
    np.testing.assert_allclose(detections.boxes, [row["box"] for row in expected], atol=0.1)


@pytest.mark.parametrize("name", ["model.safetensors", "model.onnx"])
def test_files_of_release_0_1_give_its_detections(name):
    directory = ROOT / "tests" / "fixtures" / "release-0.1"
    detector = dpp.load(directory / name, engine="onnx" if name.endswith("onnx") else "torch")
    assert detector.threshold == 0.5
    for budget in (None, 0.6):
        expected = json.loads((directory / "expected.json").read_text())[str(budget)]
        detections = detector(directory.parent / "format-1" / "shapes.jpg", threshold=0, budget=budget)[:8]
        assert detections.names == expected["names"]
        np.testing.assert_allclose(detections.scores, expected["scores"], atol=1e-5)
        np.testing.assert_allclose(detections.boxes, expected["boxes"], atol=0.05)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        (None, "not a dpp model"),
        ({"dpp": '{"format_version": 3}'}, "newer dpp"),
        ({"dpp": "{"}, "invalid metadata"),
    ],
)
def test_invalid_metadata_is_refused(tmp_path, metadata, message):
    save_file({"a": torch.zeros(1)}, tmp_path / "other.safetensors", metadata)
    with pytest.raises(DppError, match=message):
        open_model(tmp_path / "other.safetensors")


class FileHandler(BaseHTTPRequestHandler):
    def __init__(self, response, *arguments):
        self.response = response
        super().__init__(*arguments)

    def do_HEAD(self):
        self.response["paths"].append(self.path)
        self.send_response(self.response.get("status", 200))
        self.send_header("Content-Length", str(len(self.response["body"])))
        self.send_header("ETag", f'"{self.response["commit"]}{zlib.crc32(self.path.encode())}"')
        self.send_header("X-Error-Code", self.response.get("error_code", ""))
        self.send_header("X-Repo-Commit", self.response["commit"])
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        if "/resolve/" in self.path:
            self.response["downloads"].append(self.path)
        self.wfile.write(self.response["body"][: self.response.get("cut")])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    response = {"paths": [], "downloads": [], "body": b"", "commit": "0" * 40}
    with HTTPServer(("127.0.0.1", 0), partial(FileHandler, response)) as http_server:
        threading.Thread(
            target=http_server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True
        ).start()
        response["url"] = f"http://127.0.0.1:{http_server.server_port}"
        monkeypatch.setenv("DPP_MODELS_URL", response["url"])
        monkeypatch.setenv("DPP_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield response
        http_server.shutdown()


def test_published_model_downloads_once(server, tmp_path, mobilenet):
    torch.save({"model": mobilenet}, tmp_path / "served.pth")
    server["body"] = (tmp_path / "served.pth").read_bytes()
    assert resolve_model_path("dpp-m").read_bytes() == server["body"]
    classes = dpp.load("dpp-m", engine="torch").classes
    assert server["paths"] == ["/model_final_dpp_m.pth"]
    assert [(item.id, item.name) for item in (classes[0], classes[11], classes[79])] == [
        (1, "person"),
        (13, "stop sign"),
        (90, "toothbrush"),
    ]


@pytest.mark.parametrize(
    ("response", "cause"),
    [
        ({"body": b"x" * 999, "cut": 500}, "truncated"),
        ({"body": b"<html>Moved</html>"}, "not a checkpoint"),
        ({"status": 404}, "404"),
    ],
)
def test_failed_download_leaves_no_file_and_names_the_url(server, tmp_path, response, cause):
    server.update(response)
    with pytest.raises(DppError, match=f"{cause}.*Fetch .*/model_final_pro50_pretrained.pth.*--model"):
        resolve_model_path("sparse-rcnn-50")
    assert not list((tmp_path / "cache" / "models").iterdir())


@pytest.fixture
def hub(server, tmp_path, monkeypatch):
    """The local server, as the Hugging Face hub."""
    monkeypatch.setattr(constants, "ENDPOINT", server["url"])
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", server["url"] + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    return server


def test_hub_branch_updates_and_commit_stays_cached(hub, save, monkeypatch):
    spec, model = tiny_model()
    hub["body"] = save(spec, model).read_bytes()
    first_path = resolve_model_path("hf://someone/shapes")
    assert resolve_model_path("hf://someone/shapes") == first_path
    assert hub["downloads"] == ["/someone/shapes/resolve/main/model.safetensors"]

    hub.update(body=save(spec.model_copy(update={"threshold": 0.25}), model).read_bytes(), commit="1" * 40)
    second_path = resolve_model_path("hf://someone/shapes")
    assert [open_model(path)[0].threshold for path in (first_path, second_path)] == [0.5, 0.25]
    hub["paths"].clear()
    assert resolve_model_path(f"hf://someone/shapes@{'0' * 40}") == first_path
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert resolve_model_path("hf://someone/shapes") == second_path
    assert hub["paths"] == []


def test_transformers_repository_downloads_its_configuration(hub):
    hub["body"] = safetensors.torch.save({"weight": torch.zeros(1)})
    assert len(list_model_files(resolve_model_path("dfine-n"))) == 3
    assert hub["downloads"][1] == f"/ustc-community/dfine-nano-coco/resolve/{'0' * 40}/config.json"


@pytest.mark.parametrize(
    ("status", "error_code", "message"),
    [
        (401, "GatedRepo", "is gated.*hf auth login"),
        (404, "RepoNotFound", "if it is private"),
        (404, "RevisionNotFound", "Check the revision"),
    ],
)
def test_hub_error_names_the_fix(hub, status, error_code, message):
    hub.update(status=status, error_code=error_code)
    with pytest.raises(DppError, match=message):
        resolve_model_path("hf://someone/shapes@v2")


@pytest.mark.parametrize(
    ("name", "hint"),
    [("runs/demo", "hf://runs/demo"), ("gone/model.safetensors", "hf://"), ("nano", "nano-coco")],
)
def test_mistyped_path_is_not_sent_to_the_hub(hub, tmp_path, monkeypatch, name, hint):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(DppError, match=f"There is no model.*{hint}"):
        resolve_model_path(name)
    assert hub["paths"] == []
