"""What a detector accepts, and how each file of a source is accounted for."""

import io
import pickle
from fractions import Fraction

import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence
from rectangle_detector import create_detector, draw_rectangles

from dpp import DppError
from dpp.data.outputs import mark_output_directory
from dpp.data.video_writer import VideoWriter
from dpp.inference import detector as detector_module

BOXES = [(10, 10, 40, 30), (60, 20, 80, 60), (90, 50, 120, 70)]


@pytest.fixture
def detector():
    return create_detector()


def draw_image(object_count=1):
    return draw_rectangles((128, 80), BOXES[:object_count])


def encode_image(image, image_format="PNG", **options):
    image.save(buffer := io.BytesIO(), image_format, **options)
    return buffer.getvalue()


def write_video(path, object_counts):
    writer = VideoWriter(path, Fraction(10))
    for object_count in object_counts:
        writer.write(draw_image(object_count))
    writer.close()
    return path


@pytest.mark.parametrize(
    "convert",
    [
        encode_image,
        lambda image: bytearray(encode_image(image)),
        lambda image: io.BytesIO(encode_image(image)),
        lambda image: torch.tensor(np.array(image)),
        lambda image: torch.tensor(np.array(image)).permute(2, 0, 1),
        lambda image: torch.tensor(np.array(image.convert("RGBA"))).permute(2, 0, 1),
    ],
    ids=["bytes", "bytearray", "file", "HWC tensor", "CHW tensor", "RGBA tensor"],
)
def test_in_memory_inputs_give_the_same_result(detector, convert):
    source = convert(draw_image(3))
    for result in (detector(source), *detector([source]), *detector.stream(source)):
        assert result.boxes.tolist() == [list(box) for box in BOXES] and result.labels.tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"", "corrupt"),
        (io.StringIO("a"), "text mode"),
        (torch.zeros(3, 8, 8), "uint8"),
        (3.5, "not float"),
        (None, "not NoneType"),
    ],
)
def test_invalid_inputs_are_refused(detector, source, message):
    with pytest.raises(DppError, match=message):
        detector(source)


def test_bgr_applies_to_arrays_only(detector):
    array = np.asarray(draw_image())[..., ::-1]
    assert detector(array).names == ["blue"]
    assert [result.names for result in detector([array, draw_image()], bgr=True)] == [["red"], ["red"]]
    assert detector(array, bgr=True).read_image() == draw_image()


@pytest.mark.parametrize("resizes_on_device", [False, True])
def test_reused_buffers_keep_their_own_results(detector, resizes_on_device):
    detector.engine.resizes_on_device = resizes_on_device
    counts, buffer = [3, 1, 2, 0, 3], np.empty((80, 128, 3), np.uint8)

    def fill_buffer():
        for count in counts:
            buffer[:] = draw_image(count)
            yield buffer

    first, *others = map(draw_image, counts)
    stack = Image.open(io.BytesIO(encode_image(first, "TIFF", save_all=True, append_images=others)))
    for results in (
        detector(fill_buffer()),
        list(detector.stream(fill_buffer())),
        detector(ImageSequence.Iterator(stack)),
    ):
        assert list(map(len, results)) == counts
        assert [result.read_image().tobytes() for result in results] == [
            draw_image(n).tobytes() for n in counts
        ]


def test_iterator_is_not_read_ahead(detector):
    frames = iter([draw_image()] * 5)
    next(detector.stream(frames))
    assert len(list(frames)) == 4


def test_draw_shows_the_image_that_was_detected(detector, tmp_path):
    draw_image().save(path := tmp_path / "upload.png")
    with Image.open(path) as opened:
        results = [detector(opened), detector(path), *detector([path]), *detector.stream(path)]
    opened.close()
    draw_image(3).save(path)
    expected = detector(draw_image()).draw().tobytes()
    assert all(pickle.loads(pickle.dumps(result)).draw().tobytes() == expected for result in results)


def test_long_lists_reread_files_and_refuse_changed_ones(detector, tmp_path, monkeypatch):
    monkeypatch.setattr(detector_module, "MAX_STORED_BYTES", 0)
    draw_image().save(path := tmp_path / "a.png")
    still, *frames = pickle.loads(
        pickle.dumps(detector([path, write_video(tmp_path / "a.mp4", [0, 1, 2, 3])]))
    )
    assert [len(detector(result.read_image())) for result in (still, *frames)] == [1, 0, 1, 2, 3]
    draw_image(3).save(path)
    with pytest.raises(DppError, match=r"a\.png has changed"):
        still.draw()


@pytest.mark.parametrize("orientation", [1, 6])
def test_large_jpeg_is_decoded_at_reduced_scale(detector, tmp_path, orientation):
    image, exif = draw_image(3).resize((3840, 2404)), Image.Exif()
    exif[0x0112] = orientation
    image.rotate(90 * (orientation == 6), expand=True).save(path := tmp_path / "large.jpg", exif=exif)
    result = detector(path, tiles="off")
    path.unlink()
    assert isinstance(result.read_image.content, bytes)
    assert (result.width, result.height) == result.draw().size == image.size
    np.testing.assert_allclose(result.boxes, detector(image, tiles="off").boxes, atol=1)


@pytest.mark.parametrize("name", ["a.tif", "a.gif", "a.png"])
def test_every_page_is_used_or_reported(detector, tmp_path, capsys, name):
    draw_image(1).save(path := tmp_path / name, save_all=True, append_images=[draw_image(3), draw_image(2)])
    assert [(result.to_dict()["page"], len(result)) for result in detector(tmp_path)] == [
        (0, 1),
        (1, 3),
        (2, 2),
    ]
    assert len(detector(path)) == 1 and f"{name} has several pages" in capsys.readouterr().err


def test_tiff_overviews_are_not_pages(detector, tmp_path):
    import tifffile

    with tifffile.TiffWriter(tmp_path / "pyramid.tif") as writer:
        writer.write(np.asarray(draw_image()))
        writer.write(np.asarray(draw_image().reduce(2)), subfiletype=1)
    assert [result.page for result in detector(tmp_path)] == [None]


def test_corrupt_page_is_named_and_skipped(detector, tmp_path):
    import tifffile

    tifffile.imwrite(
        path := tmp_path / "a.tif",
        np.stack([draw_image(n) for n in (1, 2, 3)]),
        photometric="rgb",
        compression="zlib",
    )
    with tifffile.TiffFile(path) as stack:
        offset = stack.pages[1].dataoffsets[0]
    content, errors = path.read_bytes(), []
    path.write_bytes(content[:offset] + bytes(20) + content[offset + 20 :])
    assert list(map(len, detector.stream(path, on_error=errors.append))) == [1, 3]
    assert len(errors) == 1 and "a.tif, page 1" in str(errors[0])


@pytest.mark.parametrize("pattern", ["", "*"])
def test_each_file_of_a_directory_is_used_or_reported(detector, tmp_path, capsys, pattern):
    content, errors = encode_image(draw_image(), "JPEG"), []
    files = {
        "a.jpg": content,
        "b": content,
        "c.heic": b"",
        "d.jpg": content[:-300],
        "e.xyz1": b"?",
        "f.txt": b"",
    }
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    results = detector.stream(tmp_path / pattern, on_error=errors.append)
    assert [result.source for result in results] == [str(tmp_path / name) for name in ("a.jpg", "b")]
    assert [str(error).split(":")[0] for error in errors] == [
        str(tmp_path / name) for name in ("c.heic", "d.jpg")
    ]
    assert "e.xyz1" in capsys.readouterr().err


def test_outputs_are_read_only_when_named(detector, tmp_path):
    mark_output_directory(tmp_path / "run")
    for name in ("a.png", "run/training.png"):
        draw_image().save(tmp_path / name)
    for source in (tmp_path, tmp_path / "**" / "*.png"):
        assert [result.source for result in detector(source)] == [str(tmp_path / "a.png")]
    assert len(detector(tmp_path / "run")) == len(detector(tmp_path / "run" / "*.png")) == 1


def test_frame_stride_and_timestamps(detector, tmp_path):
    results = detector.stream([draw_image()] * 5, frame_stride=2, fps=4)
    assert [(result.frame, result.timestamp) for result in results] == [(0, 0), (2, 0.5), (4, 1)]
    write_video(tmp_path / "c.mp4", [1] * 4)
    for name in ("a.png", "b.png"):
        draw_image().save(tmp_path / name)
    lines = [result.to_dict() for result in detector.stream(tmp_path, frame_stride=3)]
    assert [(line.get("timestamp"), line.get("is_keyframe")) for line in lines] == [(None, None)] * 2 + [
        (0, True),
        (0.3, True),
    ]


def test_tracks_start_anew_with_each_source(detector, tmp_path):
    videos = [write_video(tmp_path / f"{count}.mp4", [count] * 4) for count in (2, 1)]
    results = list(detector.stream(videos, track=True, detect_interval=2))
    assert [result.is_keyframe for result in results] == [True, False] * 4
    assert [result.track_ids.tolist() for result in results] == [[1, 2]] * 4 + [[1]] * 4
    assert results[1][1].to_supervision().tracker_id.tolist() == [2]
    assert results[1].to_records()[1].items() >= {"frame": 1, "timestamp": 0.1, "track_id": 2}.items()


@pytest.mark.parametrize(
    "options",
    [
        {"frame_stride": 0},
        {"fps": 0},
        {"size": 8},
        {"threshold": 2},
        {"detect_interval": 3},
        {"detect_interval": 0, "track": True},
    ],
    ids=str,
)
def test_stream_validates_options_before_the_first_frame(detector, options):
    with pytest.raises(DppError, match=next(iter(options)).replace("_", ".")):
        detector.stream([], **options)
