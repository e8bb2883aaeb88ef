"""The page, in a real browser."""

import shutil

import pytest
import torch
from report_support import HOSTILE, WORKLOAD, model, save, save_jax_model

import convtune
from convtune.cli import main

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api", reason="needs playwright")
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture
def page(browser, tmp_path, request):
    """Whatever a test does, the page asks for nothing but itself and reports no error."""
    (workload := tmp_path / "model.csv").write_text(WORKLOAD)
    store, path = save(tmp_path / "gpu", *model(), device=HOSTILE), tmp_path / "page.html"
    flags = ["--title", HOSTILE, "--peak-tflops", "100", "--bandwidth", "1"]
    flags += getattr(request, "param", [str(workload)])
    save_jax_model(store, device=HOSTILE)
    assert main(["report", "--from", str(store), "-o", str(path), *flags]) == 0
    requests, errors = [], []
    with browser.new_context(offline=True) as context:
        page = context.new_page()
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", errors.append)
        page.on("console", lambda message: errors.append(message.text))
        page.goto(path.as_uri())
        yield page
    assert (requests, errors) == ([path.as_uri()], [])


def test_a_comparisons_page_has_its_findings_and_fits_a_phone(browser, tmp_path):
    layer = torch.nn.Sequential()
    layer.add_module(name := HOSTILE.replace(".", ""), torch.nn.Conv1d(2, 2, 3))
    found = convtune.compare(lambda: layer(torch.ones(1, 2, 8)), rounds=3, effort="quick")
    (path := tmp_path / "page.html").write_text(found.to_html(HOSTILE), encoding="utf-8")
    requests, errors = [], []

    with browser.new_context(offline=True, viewport={"width": 380, "height": 700}) as context:
        page = context.new_page()
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: errors.append(message.text))
        page.goto(path.as_uri())

        assert page.locator("#verdict").inner_text() == found.verdict
        assert page.get_by_role("cell", name="1x2x8 * 2x2x3").is_visible()
        assert page.get_by_role("cell", name=name).is_visible()
        assert page.locator(".bar").count() == 2 * len(found.shares)
        assert page.evaluate("document.documentElement.scrollWidth") <= 380
    assert (requests, errors) == ([path.as_uri()], [])


def names(page):
    return page.locator(".row button:visible").all_text_contents()


def test_a_heading_sorts_by_value_and_then_reverses(page):
    def sorted_by(heading):
        page.locator("#problems > thead").get_by_role("button", name=heading).click()
        return names(page)

    assert names(page) == ["block", "stem", HOSTILE]
    # As text, 9.00 us would come before 80.0 us and 300 us.
    assert sorted_by("After") == ["stem", "block", HOSTILE]
    assert sorted_by("After") == [HOSTILE, "block", "stem"]
    assert sorted_by("Gain") == [HOSTILE, "stem", "block"]
    assert sorted_by("Layer") == [HOSTILE, "block", "stem"]


def test_a_row_opens_to_its_candidates_and_closes_by_keyboard(page):
    opened = page.locator(".candidates:visible")
    assert opened.count() == 0

    page.get_by_role("button", name="stem").click()

    assert "then cudnn engine 48 (k2=1)\t300 µs" in opened.locator(".winner").inner_text()
    assert "declined: needs stride 1 <b>" in opened.inner_text()
    page.keyboard.press("Enter")
    assert opened.count() == 0


def test_the_filter_hides_rows_and_a_point_opens_its_own(page):
    page.get_by_role("searchbox").fill("BLOCK forward")
    assert names(page) == ["block"]

    page.locator("circle.after", has_text="stem").click()

    assert "8x16x32x32" in page.locator(".candidates:visible").inner_text()


def test_a_hostile_name_stays_text(page):
    assert page.title().startswith(HOSTILE)
    assert page.locator("h1").text_content() == HOSTILE
    assert page.locator(".bars .name").last.get_attribute("title") == HOSTILE
    assert page.locator("svg title").last.text_content().startswith(HOSTILE)
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 1)
    assert page.evaluate("window.hit") is None


def test_a_phone_does_not_scroll_sideways(page):
    page.set_viewport_size({"width": 390, "height": 800})

    assert page.evaluate("document.documentElement.scrollWidth") <= 390


@pytest.mark.parametrize("page", [["--environment", "jax"]], indirect=True)
def test_the_page_of_jax_compares_with_xla(page):
    page.locator(".row button").first.click()
    page.set_viewport_size({"width": 390, "height": 800})

    assert page.locator("#before, #after").all_text_contents() == ["600 µs", "300 µs"]
    candidates = page.locator(".candidates:visible").inner_text()
    assert "XLA\t400 µs" in candidates and f"skipped: {HOSTILE}" in candidates
    assert "PyTorch" not in page.locator("body").inner_text()
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


@pytest.mark.parametrize("page", [[]], indirect=True)
def test_the_page_of_pytorch_names_what_was_tuned_for_jax_and_leaves_it_out(page):
    page.get_by_text("Left out: 2 problems tuned for a JAX program").click()

    assert "8x24x32x32" in page.locator("#for-jax").inner_text()
    assert (page.locator("#before").text_content(), len(names(page))) == ("1.05 ms", 3)
