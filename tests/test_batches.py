import numpy as np
import pytest
import torch
from PIL import Image

from dpp.cluster import Cluster
from dpp.data.dataset import Annotation, Dataset
from dpp.data.discover import open_dataset
from dpp.data.preprocess import preprocess
from dpp.spec import Preprocessing
from dpp.training.auto_config import infer_settings
from dpp.training.batches import Batches, Order
from dpp.training.presets import get_preset
from dpp.training.recipe import compute_input_side
from dpp.training.transforms import Example, apply_paper_augmentation, create_mosaic


@pytest.mark.parametrize(("size", "early"), [(512, 320), (400, 256), (320, 320)])
def test_images_grow_to_full_size_and_their_boxes_with_them(demo, size, early):
    config = get_preset("nano").with_settings({"size": size, "zoom": 0})
    batches = Batches(open_dataset(demo).split("train"), config.model.preprocessing, config.recipe, Cluster())
    [first], [last] = (
        batches[Order(0, False, compute_input_side(config.recipe, at, size))] for at in (0, 0.8)
    )
    assert [batch.pixels.shape[3] for batch in (first, last)] == [side + -side % 32 for side in (early, size)]
    small, large = (
        batch.targets.get_image(0)[0][:, 2:] - batch.targets.get_image(0)[0][:, :2] for batch in (first, last)
    )
    torch.testing.assert_close(small, large * early / size, atol=1, rtol=0)


@pytest.mark.parametrize("seed", range(30))
def test_boxes_follow_pixels(seed):
    random, image = np.random.default_rng(seed), Image.new("RGB", (300, 200))
    corner = random.integers(0, [200, 100])
    box = [*corner.tolist(), *(corner + random.integers(40, 100, 2)).tolist()]
    image.paste((255, 0, 0), box)
    example = Example(image, np.array([box], dtype=float), np.array([0]))
    blank = Example(Image.new("RGB", (100, 300)), np.zeros((0, 4)), np.zeros(0, dtype=int))
    results = (
        apply_paper_augmentation(example, Preprocessing(short_side=320, long_side=500), random),
        create_mosaic([example], (320, 224), 320, 0.35, random),
        create_mosaic([example], (96, 96), 320, 0.35, random, np.ones(1)),
        create_mosaic([blank, example, blank, blank], (320, 224), 320, 0.35, random),
    )
    for result in results:
        pixels = np.asarray(result.image, dtype=int)
        rows, columns = np.nonzero(pixels[..., 0] - pixels[..., 1] > 80)
        if len(result.boxes) and len(rows):
            np.testing.assert_allclose(
                result.boxes[0], [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], atol=2
            )
    assert any(len(result.boxes) for result in results)


@pytest.mark.parametrize(("side", "mosaic_share"), [(40, 1), (200, 0.5)])
def test_large_objects_are_also_seen_outside_mosaics(tmp_path, side, mosaic_share):
    dataset = Dataset(tmp_path, "COCO")
    dataset.add("train", tmp_path / "a.jpg", (400, 300), [Annotation((0, 0, side, side), 0)])
    assert infer_settings(dataset.split("train"))["mosaic_share"] == mosaic_share


def test_inferred_size_grows_as_objects_shrink(demo, shared_data):
    sizes = [
        infer_settings(open_dataset(path).split("train"))["size"]
        for path in (demo, shared_data / "bccd", shared_data / "aquarium")
    ]
    assert sizes[0] == 256 and sizes[0] < sizes[1] < sizes[2]


@pytest.mark.parametrize("size", [512, 2048])
def test_window_size_bounds_the_canvas(demo, size):
    config = get_preset("nano").with_settings({"size": size, "window_size": 256})
    batches = Batches(open_dataset(demo).split("train"), config.model.preprocessing, config.recipe, Cluster())
    [batch], [final_batch] = batches[Order(0, True)], batches[Order(1, False)]
    assert batch.pixels.shape[2:] == (256, 256)
    assert max(final_batch.pixels.shape[2:]) == (512 if size == 512 else 256)


def test_windows_contain_objects_and_favor_rare_classes():
    boxes = np.array([[100, 100, 110, 110], [1800, 900, 1810, 910]], dtype=float)
    example, random = Example(Image.new("RGB", (1920, 1080)), boxes, np.arange(2)), np.random.default_rng(0)
    windows = [create_mosaic([example], (64, 64), 1920, 0, random, np.array([1, 3])) for _ in range(300)]
    fractions = np.bincount(np.concatenate([window.labels for window in windows])) / len(windows)
    np.testing.assert_allclose(fractions, [0.2, 0.6], atol=0.07)


def test_padding_is_zero_after_normalization(demo):
    config = get_preset("dpp-m-r50").with_settings({"short_side": 128, "batch_size": 4})
    batches = Batches(open_dataset(demo).split("train"), config.model.preprocessing, config.recipe, Cluster())
    [batch] = batches[Order(0, False)]
    assert len(batch.sizes.unique(dim=0)) > 1
    for pixels, (height, width) in zip(batch.pixels, batch.sizes, strict=True):
        assert pixels[:, height - 1, width - 1].any()
        assert not pixels[:, height:].any() and not pixels[:, :, width:].any()


@pytest.mark.parametrize(
    ("box_sides", "expected_size", "expected_window"),
    [
        ([18], 1920, 256),
        ([36], 960, 256),
        ([9], 1920, 256),
        ([120], 320, 256),
        ([900], 320, None),
        ([18, 960], 640, None),
    ],
)
def test_small_objects_train_on_windows_of_a_large_input(tmp_path, box_sides, expected_size, expected_window):
    dataset = Dataset(tmp_path, "COCO")
    for index, side in enumerate(box_sides * 5):
        dataset.add("train", tmp_path / f"{index}.jpg", (1920, 1080), [Annotation((0, 0, side, side), 0)])
    settings = infer_settings(dataset.split("train"))
    assert (settings["size"], settings.get("window_size")) == (expected_size, expected_window)


def test_window_follows_the_size_that_the_user_gives(tmp_path):
    dataset = Dataset(tmp_path, "COCO")
    dataset.add("train", tmp_path / "a.jpg", (2000, 1000), [Annotation((0, 0, 300, 300), 0)])
    settings = infer_settings(dataset.split("train"), size=1280)
    assert settings["window_size"] == 384 and "size" not in settings


@pytest.mark.parametrize("max_cache_bytes", [0, 2**31])
@pytest.mark.parametrize("orientation", [1, 6])
def test_boxes_follow_a_jpeg_decoded_at_reduced_scale(tmp_path, monkeypatch, max_cache_bytes, orientation):
    monkeypatch.setattr("dpp.training.batches._MAX_CACHE_BYTES", max_cache_bytes)
    image, box = Image.new("RGB", (2400, 1600)), (800, 400, 1400, 1200)
    image.paste("white", box)
    (exif := Image.Exif())[0x0112] = orientation
    image.rotate(90 * (orientation == 6), expand=True).save(tmp_path / "a.jpg", exif=exif)
    dataset = Dataset(tmp_path, "COCO")
    dataset.add("train", tmp_path / "a.jpg", image.size, [Annotation(box, 0)])
    config = get_preset("nano").with_settings({"size": 192, "batch_size": 1, "zoom": 0})
    batches = Batches(dataset.split("train"), config.model.preprocessing, config.recipe, Cluster())
    [batch] = batches[Order(0, False)]
    rows, columns = np.nonzero(batch.pixels[0, 0].numpy() > 0.3)
    expected = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    np.testing.assert_allclose(batch.targets.boxes[0, 0], expected, atol=1)


def test_training_images_are_about_as_sharp_as_in_inference(tmp_path):
    """At an integer scale factor, inference averages blocks, which is sharper than a bilinear filter."""
    noise = np.random.default_rng(0).integers(256, size=(256, 256), dtype=np.uint8)
    (image := Image.fromarray(noise).convert("RGB")).save(tmp_path / "a.png")
    dataset = Dataset(tmp_path, "COCO")
    dataset.add("train", tmp_path / "a.png", image.size, [Annotation((0, 0, 9, 9), 0)])
    config = get_preset("nano").with_settings({"size": 128, "batch_size": 32, "zoom": 0})
    preprocessing = config.model.preprocessing
    [batch] = Batches(dataset.split("train"), preprocessing, config.recipe, Cluster())[Order(0, False)]
    contrast = batch.pixels[:, 0].std((1, 2)).mean() * preprocessing.std[0]
    assert contrast > 0.7 * preprocess(image, preprocessing).std()


@pytest.mark.parametrize(("color_jitter", "hue_range"), [(0, (0, 1)), (1, (5, 25))])
def test_color_jitter_shifts_hues_but_keeps_green_green(color_jitter, hue_range):
    example = Example(Image.new("RGB", (32, 32), (40, 160, 40)), np.zeros((0, 4)), np.zeros(0, dtype=int))
    random = np.random.default_rng(0)
    images = [create_mosaic([example], (32, 32), 32, 0, random, None, color_jitter).image for _ in range(99)]
    shifts = [abs(image.convert("HSV").getpixel((16, 16))[0] - 85) * 360 / 255 for image in images]
    assert hue_range[0] <= np.mean(shifts) <= hue_range[1]
