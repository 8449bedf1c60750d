"""The site in real Chromium, from `file://` and under a subpath."""

import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import product
from pathlib import Path

import msgspec
import pytest
from playwright.sync_api import sync_playwright
from site_helpers import save_benchmark

from helpers import CHECKOUT, METHODS, make_record, save_record
from semibreve.leaderboard.site import write_site
from semibreve.planning.method_spec import read_method
from semibreve.records.pending import MissingRuns
from semibreve.records.publishing import publish_backlog
from semibreve.records.schema import Record

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
MEAN_TEACHER = read_method("mean_teacher").title
UNSAFE_NAME = "</script><img src=x onerror=alert(1)>"
ACCURACIES = {"supervised": 0.5, "fixmatch": 0.8, UNSAFE_NAME: 0.3, "mean_teacher": 0.6}
# A function of a page. It returns what a visitor could not read without scrolling sideways or zooming.
FIND_LAYOUT_PROBLEMS = """() => {
  const problems = [];
  const getVisible = (selector) => [...document.querySelectorAll(selector)].filter((item) => item.checkVisibility());
  if (document.documentElement.scrollWidth > innerWidth) problems.push("the page overflows");
  for (const table of getVisible("table.scores")) {
    if (!table.querySelector("[data-main], .caveat")) problems.push("a table has no main score");
  }
  for (const cell of getVisible("[data-main]")) {
    const { left, right } = cell.getBoundingClientRect();
    const minLeft = cell.parentElement.cells[0].getBoundingClientRect().right;
    const maxRight = cell.closest(".scroll-container").getBoundingClientRect().right;
    if (left < minLeft - 1 || right > maxRight + 1) problems.push(`off screen: ${cell.innerText}`);
  }
  for (const text of getVisible("svg text")) {
    const { a, b } = text.getScreenCTM();
    const pixels = parseFloat(getComputedStyle(text).fontSize) * Math.hypot(a, b);
    if (pixels < 11) problems.push(`${pixels} px: ${text.textContent}`);
  }
  return problems;
}"""

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture(autouse=True)
def close_pages(browser):
    yield
    for context in browser.contexts:
        context.close()


@pytest.fixture
def site_directory(monkeypatch):
    for name in ("GITHUB_REPOSITORY", "CI_PROJECT_URL"):
        monkeypatch.delenv(name, raising=False)
    best_epoch = {"over_clips": 0.9, "over_batches": 0.95}
    for (method, accuracy), labels, fold in product(ACCURACIES.items(), ["10%", "25%"], [1, 2]):
        save_record(
            make_record(
                method, accuracy + fold / 100, fold, labels=labels, dataset="esc10", folds=2, best_epoch=best_epoch
            )
        )
    save_record(make_record("uda", dataset="esc10", folds=2, status="failed", metrics={}, error="Training failed"))
    missing_record = msgspec.convert(make_record("vat", dataset="esc10", folds=2, status="not run"), Record)
    publish_backlog("all", [MissingRuns(missing_record, [(1, 0), (2, 0)], 90, "Test CPU, 1 thread, fp32")])
    write_site()
    return Path("public").absolute()


def get_visible_methods(page):
    return page.locator("table.scores tbody tr:visible th a").all_inner_texts()


def test_every_link_resolves_without_errors_external_requests_or_overflow(browser, site_directory):
    base_url = f"{site_directory.as_uri()}/"
    page = browser.new_page(viewport={"width": 360, "height": 700})
    errors = []
    page.on("console", lambda message: errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("dialog", lambda dialog: errors.append(dialog.message) or dialog.dismiss())
    page.route(
        lambda url: not url.startswith(base_url), lambda route: errors.append(route.request.url) or route.abort()
    )
    pending = ["index.html"]
    visited = {"index.html"}
    while pending:
        name = pending.pop()
        assert (site_directory / name).is_file()
        if name.endswith(".html"):
            page.goto(base_url + name)
            assert page.evaluate("document.documentElement.scrollWidth") <= 360, name
            assert page.locator("h1").count() == 1
            links = {link.partition("#")[0] for link in page.evaluate("[...document.links].map(link => link.href)")}
            assert all(link.startswith(base_url) for link in links)
            unvisited = {link.removeprefix(base_url) for link in links} - visited
            pending += unvisited
            visited |= unvisited
    assert errors == []
    assert visited | {"board.css", "board.js"} == {
        str(path.relative_to(site_directory)) for path in site_directory.rglob("[!.]*.*")
    }


def test_the_site_works_under_a_subpath(browser, site_directory):
    handler = partial(SimpleHTTPRequestHandler, directory=site_directory.parent)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        page = browser.new_page()
        statuses = set()
        page.on("response", lambda response: statuses.add(response.status))
        page.goto(f"http://127.0.0.1:{server.server_port}/public/")
        page.get_by_role("link", name="81.5").first.click()
        page.get_by_role("button", name="Copy").first.wait_for()
        server.shutdown()
    assert statuses - {304} == {200}


def open_table_page(browser, site_directory, **options):
    page = browser.new_page(**options)
    page.goto(next(site_directory.glob("tables/*.html")).as_uri())
    return page


def test_main_scores_are_on_screen_and_plot_text_is_legible(browser):
    """The site has every tagging method on five corpora, and the published records of the speech tracks."""
    gains = {method: index / 100 for index, method in enumerate(METHODS) if method != "supervised"}
    save_benchmark(gains, fold_count=2)
    Path("results").mkdir()
    for path in (CHECKOUT / "results").glob("*.jsonl"):
        if path.name.startswith(("noisy_speech", "speechocean762", "esc10-paper")):
            shutil.copy(path, "results")
    write_site()
    patterns = ["paper.html", "tracks/*", "corpora/fsdd*", "methods/uda*", "tables/urbansound8k*.html", "index.html"]
    paths = [path for pattern in patterns for path in Path("public").absolute().glob(pattern)]
    assert len(paths) == 9
    page = browser.new_page()
    for path in [min(Path("public").absolute().glob("cells/speechocean762*")), *paths]:
        page.goto(path.as_uri())
        for width in (390, 1280):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate(FIND_LAYOUT_PROBLEMS) == [], (path, width)
    text = page.inner_text("body")
    assert "semi-supervised" in text
    assert len(text.split()) < 1500
    assert page.evaluate("document.documentElement.scrollHeight") < 5 * 800
    assert page.locator("svg text:visible").count() > 10


def test_the_header_and_the_first_column_stay_in_view(browser):
    save_benchmark({f"method{index}": 0 for index in range(20)}, ["esc50", "esc10"], fold_count=2)
    write_site()
    for width in (390, 1280):
        page = browser.new_page(viewport={"width": width, "height": 400})
        page.goto(Path("public/index.html").absolute().as_uri())
        page.wait_for_selector("[data-overflow]")
        page.evaluate("document.querySelector('tbody tr:nth-child(12)').scrollIntoView()")
        page.evaluate("document.querySelector('.scroll-container').scrollLeft = 150")
        page.wait_for_function("Math.abs(document.querySelector('thead').getBoundingClientRect().top) < 3")
        container, name = (
            page.locator(selector).first.bounding_box() for selector in (".scroll-container", "tbody th")
        )
        assert container["y"] < -300
        assert name["x"] == pytest.approx(container["x"], abs=2)


def test_a_table_opens_on_its_fullest_budget_and_sorts_by_keyboard(browser, site_directory):
    save_record(make_record("supervised", labels="1/class", dataset="esc10", folds=2))
    write_site()
    page = open_table_page(browser, site_directory)
    assert page.get_by_role("button", pressed=True).inner_text() == "10%"
    button = page.get_by_role("button", name="Accuracy, %")
    ranked = [UNSAFE_NAME, "Supervised", MEAN_TEACHER, "FixMatch"]
    for expected_order, direction in [(ranked[::-1], "descending"), (ranked, "ascending")]:
        button.press("Enter")
        assert get_visible_methods(page) == [*expected_order, "UDA"]
        assert button.locator("..").get_attribute("aria-sort") == direction
    page.get_by_role("button", name="1/class").click()
    assert get_visible_methods(page) == ["Supervised"]


def test_the_filter_ignores_case_and_hyphens_and_reports_no_match(browser, site_directory):
    page = open_table_page(browser, site_directory)
    expected_by_query = {
        "Fix-MATCH": ["FixMatch"],
        "meanteacher": [MEAN_TEACHER],
        "mean_teacher, match": ["FixMatch", MEAN_TEACHER],
        "mean match": [],
    }
    for query, expected in expected_by_query.items():
        page.get_by_label("Filter").fill(query)
        assert get_visible_methods(page) == ["Supervised", *expected]
        assert page.get_by_role("status").text_content() == ("" if expected else "No method matches “mean match”.")


def test_gains_against_a_chosen_row_and_the_filter_survive_back(browser, site_directory):
    page = open_table_page(browser, site_directory)
    gains = page.locator("[data-gain]:visible .gain")
    page.get_by_role("button", name="25%").click()
    page.get_by_label("Filter").fill("match")
    assert gains.all_inner_texts() == ["+30.0"]
    page.get_by_label("Gains against").select_option(MEAN_TEACHER)
    assert gains.all_inner_texts() == ["−10.0", "+20.0"]
    page.get_by_role("link", name="FixMatch").click()
    page.wait_for_url("**/fixmatch.html")
    page.go_back()
    assert (get_visible_methods(page), gains.all_inner_texts()) == (["Supervised", "FixMatch"], ["−10.0", "+20.0"])
    assert (page.get_by_label("Filter").input_value(), page.get_by_role("button", pressed=True).inner_text()) == (
        "match",
        "25%",
    )
    assert f"Differences are from {MEAN_TEACHER}" in page.inner_text("main")
    assert "Download the whole table" in page.inner_text("main")


def test_a_command_is_copied_exactly(browser, site_directory):
    page = browser.new_page(permissions=["clipboard-read", "clipboard-write"])
    page.goto(min(site_directory.glob("cells/esc10-fixmatch*")).as_uri())
    page.get_by_role("button", name="Copy").first.click()
    page.get_by_role("button", name="Copied").wait_for()
    copied = page.evaluate("navigator.clipboard.readText()")
    assert copied.startswith("semibreve train --dataset esc10 --method fixmatch")
    assert copied == page.locator(".command code").first.text_content()


def test_the_page_renders_without_javascript_and_in_dark_mode(browser, site_directory):
    page = open_table_page(browser, site_directory, java_script_enabled=False)
    assert page.locator("h3").all_inner_texts() == ["With 10% of the labels", "With 25% of the labels"]
    assert get_visible_methods(page)[:2] == ["Supervised", "FixMatch"]
    assert "81.5 ± 0.7" in page.inner_text("table.scores")
    assert page.locator("button, input, select").count() == 0
    page = open_table_page(browser, site_directory, color_scheme="dark")
    text_color = page.evaluate("getComputedStyle(document.body).color")
    assert (
        page.evaluate("getComputedStyle(document.querySelector('svg text')).fill") == text_color == "rgb(231, 234, 240)"
    )
