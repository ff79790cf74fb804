"""The files that `dpp detect` writes."""

import csv
import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from fractions import Fraction

import av
import numpy as np
import pytest
from conftest import tiny_model
from PIL import Image
from video_files import corrupt_packet, create_pixels, write_video

import dpp
from dpp import DppError
from dpp.checkpoints.safetensors_io import save_model
from dpp.data.file_index import iterate_files
from dpp.data.video import probe_video, read_frames
from dpp.inference import detector as detector_module
from dpp.inference.output_directory import AppendOnlyFile, OutputDirectory
from dpp.spec import Category
from dpp.visualization import text
from dpp.visualization.drawing import TrailDrawer, draw_detections

CLASSES = tuple(Category(id=key + 5, name=name) for key, name in enumerate(["=1+1", '猫, "cat"', "-dog"]))
requires_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and resource limits")


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    spec, model = tiny_model()
    path = tmp_path_factory.mktemp("model") / "model.safetensors"
    save_model(
        path, spec.model_copy(update={"classes": CLASSES, "threshold": 0.001}), model.get_stored_state()
    )
    return path


@pytest.fixture(scope="module")
def detector(model_path):
    return dpp.load(model_path, engine="torch")


@pytest.fixture
def run_detect(detector, cli, monkeypatch, tmp_path):
    """Run `dpp detect --json` in `tmp_path`, with a.jpg and b.jpg. Return status, results and stderr."""
    monkeypatch.setattr(detector_module, "load", lambda *_: detector)
    monkeypatch.chdir(tmp_path)
    write_images(tmp_path, "a.jpg", "b.jpg")

    def run(*arguments):
        status, stdout, stderr = cli("detect", *arguments, "--json")
        return status, list(map(json.loads, stdout.splitlines())), stderr

    return run


def write_images(directory, *names):
    for index, name in enumerate(names):
        (directory / name).parent.mkdir(exist_ok=True)
        Image.fromarray(create_pixels(index + 10)).save(directory / name)


def read_json_lines(path):
    return list(map(json.loads, path.read_text().splitlines()))


def read_files(directory):
    paths = (path for path in directory.rglob("[!.]*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def test_each_format_holds_the_printed_detections(run_detect, tmp_path):
    write_images(tmp_path, "0007.jpg")
    write_video(tmp_path / "clip.MP4", 5, format="mp4")
    status, lines, _ = run_detect("0007.jpg", "clip.MP4", "--explain", "--coco", "--yolo")
    out = tmp_path / "dpp-out"
    assert status == 0 and lines == read_json_lines(out / "results.jsonl")
    best = lines[0]["detections"][0]
    left, top, right, bottom = best["box"]
    records = json.loads((out / "results.coco.json").read_text())
    assert len(records) == sum(len(line["detections"]) for line in lines)
    assert (records[0]["image_id"], records[0]["category_id"]) == (7, best["category_id"])
    assert records[0]["bbox"] == pytest.approx([left, top, right - left, bottom - top])
    label, *box = (out / "yolo-results/0007.txt").read_text().split()[:5]
    assert (out / "yolo-results/classes.txt").read_text("utf-8").splitlines()[int(label)] == best["name"]
    expected = [(left + right) / 192, (top + bottom) / 128, (right - left) / 96, (bottom - top) / 64]
    assert list(map(float, box)) == pytest.approx(expected, abs=1e-4)
    assert (out / "0007.detected.jpg").exists() and (out / "0007.explained.png").exists()
    assert (
        probe_video(out / "clip.detected.mp4")[:2] == probe_video(out / "clip.explained.mp4")[:2] == (5, 10)
    )


def test_ids_and_label_files_are_unique_and_lead_to_their_sources(run_detect, tmp_path):
    names = ["7.jpg", "007.jpg", "more/7.jpg", "8.jpg", "classes.jpg", "clip_000001.jpg"]
    write_images(tmp_path, *names)
    write_video(tmp_path / "clip.mp4", 2)
    Image.new("RGB", (40, 40)).save(
        "scan.tif", save_all=True, append_images=[Image.new("RGB", (40, 40), "red")]
    )
    assert run_detect("clip.mp4", *names, "scan.tif", "--coco", "--yolo", "--out", "out")[0] == 0
    images = read_json_lines(tmp_path / "out/results.images.jsonl")
    assert len({str(image["image_id"]) for image in images}) == len(images) == 10
    label_files = {f"yolo-results/{path.name}" for path in (tmp_path / "out/yolo-results").iterdir()}
    assert (
        label_files == {"yolo-results/classes.txt", *(image["label_file"] for image in images)}
        and len(label_files) == 11
    )
    records = json.loads((tmp_path / "out/results.coco.json").read_text())
    assert {(record["image_id"], record["file_name"]) for record in records} == {
        (image["image_id"], image["source"]) for image in images
    }
    assert len(list(tmp_path.glob("out/scan_*.detected.jpg"))) == 2


def test_csv_keeps_names_as_text(run_detect, tmp_path):
    write_images(tmp_path, "@a,b.jpg")
    _, [line], _ = run_detect("@a,b.jpg", "--csv")
    with (tmp_path / "dpp-out/results.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    escaped_names = {"=1+1": "'=1+1", '猫, "cat"': '猫, "cat"', "-dog": "'-dog"}
    assert [(row["source"], row["name"], float(row["x2"])) for row in rows] == [
        ("'@a,b.jpg", escaped_names[item["name"]], item["box"][2]) for item in line["detections"]
    ]
    assert rows


def test_options_reach_the_detector(run_detect, detector):
    name = detector("a.jpg", size=64).names[0]
    _, lines, _ = run_detect(
        "a.jpg", "--size", 64, "--tiles", "off", "--classes", '"{}"'.format(name.replace('"', '""'))
    )
    assert lines == [detector("a.jpg", size=64, tiles="off", classes=[name]).to_dict()]


def test_tracks_are_written_and_summarized_per_source(run_detect, tmp_path):
    write_video(tmp_path / "clip.mp4", 9)
    status, lines, stderr = run_detect(
        "clip.mp4", "clip.mp4", "--mot", "--detect-interval", 2, "--frame-stride", 2
    )
    assert status == 0 and lines[:5] == lines[5:]
    assert [(line["frame"], line["timestamp"], line["is_keyframe"]) for line in lines[:5]] == [
        (index, index / 10, index % 4 == 0) for index in range(0, 9, 2)
    ]
    expected = [
        [line["frame"] + 1, item["track_id"], *item["box"][:2]]
        for line in lines[:5]
        for item in line["detections"]
    ]
    for stem in ("clip", "clip-2"):
        assert np.loadtxt(f"dpp-out/mot-results/{stem}.txt", delimiter=",")[:, :4].tolist() == expected
    summaries = [line.partition("tracks: ") for line in stderr.splitlines() if "tracks: " in line]
    assert [summary[0] for summary in summaries] == ["clip.mp4: 5 frames; 3 keyframes (60%); "] * 2
    assert sum(int(word) for word in summaries[0][2].split() if word.isdecimal()) == len(
        {row[1] for row in expected}
    )


def test_directory_of_frames_is_one_mot_sequence(run_detect, tmp_path):
    write_images(tmp_path, "img1/1.jpg", "img1/2.jpg", "img1/3.jpg")
    assert run_detect("img1", "--mot", "--frame-stride", 2)[0] == 0
    assert set(np.loadtxt("dpp-out/mot-results/img1.txt", delimiter=",")[:, 0]) == {1, 3}


def test_saved_video_keeps_timestamps_and_aspect_ratio(run_detect, tmp_path):
    def set_aspect_ratio(_, stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    write_video(tmp_path / "clip.mkv", 4, pts=[0, 1, 2, 40], configure=set_aspect_ratio)
    assert run_detect("clip.mkv", "--out", "out")[0] == 0
    with av.open("out/clip.detected.mp4") as container:
        assert container.streams.video[0].sample_aspect_ratio == 2
        assert [frame.time for frame in container.decode()] == pytest.approx([0, 0.1, 0.2, 4])


def test_corrupt_frame_is_named_and_sets_the_status(run_detect, tmp_path):
    corrupt_packet(write_video(tmp_path / "clip.mp4", 10), 0)
    status, lines, stderr = run_detect("clip.mp4", "--out", "out")
    assert status == 1 and "clip.mp4: cannot decode frames 0 to 4" in stderr
    assert len(lines) == probe_video(tmp_path / "out/clip.detected.mp4").frame_count == 5


def test_outputs_replace_neither_each_other_nor_an_input(run_detect, tmp_path):
    write_images(tmp_path, "more/A.jpg")
    run_detect("a.jpg", "--out", ".")
    inputs = {name: (tmp_path / name).read_bytes() for name in ("a.jpg", "more/A.jpg", "a.detected.jpg")}
    assert run_detect(*inputs, "--out", ".")[0] == 0
    assert read_files(tmp_path).items() >= inputs.items()
    assert len(list(tmp_path.glob("*.detected.jpg"))) == 1 + 3


@pytest.mark.parametrize("output_directory", [".", "dpp-out"])
def test_outputs_are_not_read_as_inputs(run_detect, tmp_path, output_directory):
    for _ in range(2):
        assert len(run_detect(".", "--yolo", "--coco", "--csv", "--out", output_directory)[1]) == 2
    assert [path.name for path in iterate_files(tmp_path)] == ["a.jpg", "b.jpg"]


@pytest.mark.parametrize(
    "arguments",
    [
        ("a.jpg", "--budget", 40),
        ("a.jpg", "--budget", 0.001),
        ("a.jpg", "--classes", "bird"),
        ("a.jpg", "--track", "--detect-interval", "often"),
        ("a.jpg", "--detect-interval", 2),
        ("a.jpg", "--frame-stride", 0),
        ("corrupt.jpg",),
    ],
)
def test_refused_run_keeps_earlier_results(run_detect, tmp_path, arguments):
    (tmp_path / "corrupt.jpg").write_text("text")
    run_detect("b.jpg", "--coco")
    expected = read_files(tmp_path / "dpp-out")
    status, _, stderr = run_detect(*arguments, "--coco")
    assert status == 1 and "Saved" not in stderr and read_files(tmp_path / "dpp-out") == expected


def test_later_run_removes_stale_results_but_not_drawings_or_the_users_files(run_detect, tmp_path):
    out = tmp_path / "dpp-out"
    run_detect("a.jpg", "b.jpg", "--coco", "--yolo", "--csv", "--mot", "--explain")
    (out / "notes.txt").write_text("mine")
    edit_time = (out / "results.jsonl").stat().st_mtime + 60
    os.utime(out / "yolo-results/a.txt", (edit_time, edit_time))
    with (out / ".dpp-results").open("a") as manifest:
        manifest.write("notes.txt\0../a.jpg\0yolo-results/../../a.jpg\0")
    assert run_detect("b.jpg", "--out", out)[0] == 0
    assert set(read_files(out)) == {"results.jsonl", "notes.txt", "yolo-results/a.txt"} | {
        f"{stem}.{suffix}" for stem in "ab" for suffix in ("detected.jpg", "explained.png")
    }
    assert (tmp_path / "a.jpg").exists()


def test_each_multi_page_file_is_its_own_tracked_sequence(run_detect, tmp_path):
    page = Image.open(tmp_path / "a.jpg")
    for name in ("p.tif", "q.tif"):
        page.save(tmp_path / name, save_all=True, append_images=[page])
    status, lines, stderr = run_detect("a.jpg", "p.tif", "q.tif", "b.jpg", "--mot", "--out", "out")
    assert status == 0 and "p.tif: 2 frames" in stderr
    assert [line["is_keyframe"] for line in lines] == [True, True, False, True, False, True]
    frame_numbers = {
        path.stem: {row.split(",")[0] for row in path.read_text().split()}
        for path in tmp_path.glob("out/mot-results/*")
    }
    assert frame_numbers["p"] == frame_numbers["q"] == {"1", "2"}


def test_second_concurrent_run_is_refused(run_detect, tmp_path):
    with OutputDirectory(tmp_path / "out"):
        status, lines, stderr = run_detect("a.jpg", "--out", "out")
    assert (status, lines) == (1, []) and "Another `dpp detect`" in stderr
    assert run_detect("a.jpg", "--out", "out")[0] == 0


@pytest.fixture
def limit_file_size():
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    @contextmanager
    def limit(byte_count):
        resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    return limit


@requires_posix
@pytest.mark.parametrize(("source", "frame_count"), [("a.jpg", 1), ("clip.mp4", 2), ("clip.mp4", 30)])
def test_short_write_of_a_drawing_fails_the_run(run_detect, limit_file_size, tmp_path, source, frame_count):
    write_video(tmp_path / "clip.mp4", frame_count)
    with limit_file_size(700):
        status, _, stderr = run_detect(source, "--out", "out", "--threshold", 1)
    assert status == 1 and "File too large" in stderr and "Saved" not in stderr
    assert not list(tmp_path.glob("out/*.jpg"))


@requires_posix
def test_short_write_leaves_whole_records(limit_file_size, tmp_path):
    file = AppendOnlyFile(tmp_path / "list.json", suffix="]")
    file.append("[1")
    with limit_file_size(8), pytest.raises(DppError, match=r"list\.json: cannot write"):
        file.append(",1234567890")
    file.close()
    assert (tmp_path / "list.json").read_text() == "[1]"


@requires_posix
def test_sigterm_leaves_whole_lines_and_a_playable_video(model_path, tmp_path):
    path, out = write_video(tmp_path / "clip.mp4", 300), tmp_path / "out"
    arguments = ["detect", path, "--model", model_path, "--engine", "torch", "--json", "--coco", "--out", out]
    with subprocess.Popen([sys.executable, "-m", "dpp", *arguments], stdout=subprocess.PIPE) as process:
        for _ in range(5):
            process.stdout.readline()
        process.send_signal(signal.SIGTERM)
        assert all(map(json.loads, process.stdout))
    lines = read_json_lines(out / "results.jsonl")
    assert process.returncode == 130 and 5 <= len(lines) < 300
    assert len(list(read_frames(out / "clip.detected.mp4"))) == len(lines)
    assert len(json.loads((out / "results.coco.json").read_text())) == sum(
        len(line["detections"]) for line in lines
    )


def test_names_in_any_script_are_drawn_distinctly():
    names = ["猫", "犬", "고", "кот", "кит", "é", "è", "\ud800", "\0"]
    assert len({text.render_text(name, 20).tobytes() for name in names}) == len(names)


def test_installed_font_is_preferred_to_escapes():
    assert text.render_text("é", 20).width < 1.5 * text.render_text("e", 20).width


def test_track_has_one_color_for_its_box_and_its_trail():
    image, trails, labels, track_ids = (
        Image.new("RGB", (200, 200)),
        TrailDrawer(),
        np.zeros(2, int),
        np.array([4, 9]),
    )
    for left in range(0, 150, 3):
        boxes = np.array([[left, 30, left + 20, 70], [left, 130, left + 20, 170]], float)
        canvas = draw_detections(image, boxes, labels, ["", ""], track_ids=track_ids)
        trails.draw_trails(canvas, boxes, track_ids)
    assert canvas.getpixel((100, 50)) == canvas.getpixel((155, 70)) != canvas.getpixel((155, 170))
    assert canvas.getpixel((100, 150)) == canvas.getpixel((155, 170)) != (0, 0, 0)
    assert canvas.getpixel((30, 50)) == (0, 0, 0)
