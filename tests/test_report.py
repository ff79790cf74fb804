import shutil

import pytest
from scripted_detector import create_detector, detect_exactly, write_dataset

import dpp
from dpp.data.file_index import iterate_files
from dpp.evaluation import gallery

LEFT, RIGHT, BOTTOM = (10, 10, 60, 60), (100, 10, 150, 60), (10, 120, 60, 170)
MARKUP = "</script><img src=x onerror=alert(1)>\"'{{ 1 }}"
NAMES = ["cat", MARKUP]
IMAGES = [[(LEFT, 0), (RIGHT, 1)]] * 5
CORRECT = detect_exactly(IMAGES)[0]
DETECTIONS = [
    CORRECT,
    CORRECT[:1],
    [*CORRECT, (BOTTOM, {0: 0.7})],
    [*CORRECT, (BOTTOM, {1: 0.8})],
    [CORRECT[0], (RIGHT, {0: 0.9})],
]


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    """The report, opened from disk. It must make no request, log no error and open no dialog."""
    playwright = pytest.importorskip("playwright.sync_api", reason="needs the playwright package")
    if not (executable := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs chromium or google-chrome on PATH")
    root = tmp_path_factory.mktemp("report")
    data = write_dataset(root / "data", NAMES, IMAGES, file_name="{}&lt;b&gt; '.png")
    detector, baseline = create_detector(NAMES, DETECTIONS), create_detector(NAMES, [CORRECT] * 5)
    dpp.evaluate(data, detector, baseline=baseline, report=root / "out")
    url, events = (root / "out" / "index.html").as_uri(), []
    with (
        playwright.sync_playwright() as driver,
        driver.chromium.launch(executable_path=executable) as browser,
    ):
        page = browser.new_page(offline=True)
        for name in ("request", "console", "pageerror", "dialog"):
            page.on(name, lambda event: events.append(getattr(event, "url", event)))
        page.goto(url)
        yield page
    assert set(events) == {url}


def test_page_shows_the_figures(page):
    assert page.locator("#summary dd").all_inner_texts()[-3:] == ["72.7", "80.0", "76.2"]
    assert [text.strip() for text in page.locator("#errors td:not(.wide)").all_inner_texts()] == list("10022")
    assert [text.strip() for text in page.locator("#confusion td").all_inner_texts()] == [
        "5",
        "",
        "",
        "1",
        "3",
        "1",
        "1",
        "1",
        "",
    ]
    assert page.locator("#precision-recall polyline").count() == 3
    assert page.locator("#budget circle").count() == 4  # 0.15 is below the floor
    assert "60%" in page.locator("#compute").inner_text()
    assert page.locator("#comparison tr").count() == 4


def test_names_stay_text(page):
    assert page.locator("#classes tr").last.locator("th").inner_text() == MARKUP
    assert page.locator("#mistakes b").all_text_contents() == [f"{MARKUP} 0.80", "cat 0.70"]
    assert page.locator("#mistakes figcaption .note").first.text_content() == "test/3&lt;b&gt; '.png"
    assert page.locator("img").count() == page.locator(".picture > img").count() == 6


@pytest.mark.parametrize(
    ("class_name", "kind", "expected"),
    [
        ("all", "all", "4123"),
        ("cat", "all", "42"),
        ("all", "missed", "41"),
        (MARKUP, "background", "3"),
        (MARKUP, "classification", "4"),
        ("cat", "duplicate", ""),
    ],
)
def test_gallery_filter(page, class_name, kind, expected):
    page.select_option("[name=label]", label=class_name)
    page.select_option("[name=kind]", label=kind)
    names = page.locator("#gallery figure:visible .note").all_text_contents()
    assert sorted(name.removeprefix("test/")[0] for name in names) == sorted(expected)
    assert page.locator("#gallery output").inner_text() == f"{len(expected)} of 4 images"


def test_boxes_lie_on_the_enlarged_image(page):
    page.reload()
    picture = page.locator("#gallery .picture").first
    width = picture.bounding_box()["width"]
    picture.click()
    image = picture.locator("img").bounding_box()
    assert (
        image["width"] > 2 * width and picture.locator("img").evaluate("image => image.naturalWidth") == 200
    )
    box = picture.locator(".classification rect").bounding_box()
    actual = [(box[axis] - image[axis]) * 200 / image["width"] for axis in "xy"]
    assert actual == pytest.approx(RIGHT[:2], abs=1)


def test_report_replaces_only_an_earlier_report_and_is_not_read_as_data(tmp_path):
    data, detector = write_dataset(tmp_path, NAMES, IMAGES), create_detector(NAMES, [CORRECT] * 5)
    files = list(iterate_files(data))
    for _ in range(2):
        dpp.evaluate(data, detector, report=data / "report")
    assert list(iterate_files(data)) == files
    (path := data / "index.html").write_text("mine")
    detector.engine.input_shapes.clear()
    for directory, message in [(data, "not a report"), (path, "is a file")]:
        with pytest.raises(dpp.DppError, match=message):
            dpp.evaluate(data, detector, report=directory)
    assert path.read_text() == "mine" and not detector.engine.input_shapes


def test_gallery_is_bounded_and_covers_a_rare_class(tmp_path, monkeypatch):
    monkeypatch.setattr(gallery, "MAX_GALLERY_IMAGES", 6)
    monkeypatch.setattr(gallery, "_WORST_IMAGE_COUNT", 3)
    data = write_dataset(tmp_path / "data", NAMES, [[(LEFT, 0), (RIGHT, 0)]] * 19 + [[(LEFT, 1)]])
    dpp.evaluate(data, create_detector(NAMES, [[]] * 20), report=tmp_path / "out")
    text = (tmp_path / "out" / "index.html").read_text(encoding="utf-8")
    assert text.count("<figure") == 6 and "test/19.png" in text
