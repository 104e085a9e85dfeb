"""The HTML report. The slow test needs Playwright, and a Chromium on the PATH."""

import html.parser
import shutil

import pytest
import torch

import fuser
from fuser.tools.explaining.drawing import draw, runs_in

HOSTILE = "</script><img src=x onerror=alert(1)>"


@pytest.fixture
def report(fresh_dynamo):
    def layers(x, w):
        for _ in range(6):
            x = (x @ w).tanh()  # </script><img src=x onerror=alert(1)>
        return x.logcumsumexp(-1).softmax(1)

    layers.__name__ = HOSTILE
    return fuser.explain(layers, (torch.randn(3, 4), torch.randn(4, 4)), dynamic=False)


@pytest.mark.parametrize(
    ("kinds", "runs"),
    [("xababababy", [(0, 1, 1), (1, 2, 4), (9, 1, 1)]), ("aaabaaab", [(0, 4, 2)]), ("aaab", [(0, 4, 1)]), ("", [])],
)
def test_runs_cover_the_sequence(kinds, runs):
    assert list(runs_in(kinds)) == runs


def test_repeated_layers_are_drawn_once(report):
    drawing = draw(report.compilations[0])
    assert [each.title for each in drawing.boxes] == ["mm", "tanh", "logcumsumexp", "softmax"]
    assert ([each.times for each in drawing.frames], len(drawing.paths)) == ([6], 3)


def test_users_text_stays_text_and_nothing_is_fetched(report, tmp_path):
    tags, text, parser = [], [], html.parser.HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, attrs: tags.append((tag, dict(attrs))), text.append
    report.save_html(tmp_path / "report.html")
    parser.feed((tmp_path / "report.html").read_text())
    assert [tag for tag, attrs in tags if tag == "script" or attrs.keys() & {"src", "href"}] == ["script"]
    assert HOSTILE in text
    assert any(each.endswith(f"tanh()  # {HOSTILE}") for each in text)


@pytest.mark.slow
@pytest.mark.parametrize("in_a_notebook", [False, True])
def test_a_click_on_a_kernel_shows_its_source(report, tmp_path, in_a_notebook):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs Chromium")
    report.save_html(path := tmp_path / "report.html")
    if in_a_notebook:
        path.write_text(f'<meta charset="utf-8">{report._repr_html_()}')
    with playwright.sync_playwright() as driver:
        page, surprises = driver.chromium.launch(executable_path=chromium).new_page(), []
        page.on("pageerror", lambda error: surprises.append(error))
        page.on("dialog", lambda dialog: surprises.append(dialog.dismiss() or dialog))
        page.goto(path.as_uri())
        frame = page.frame_locator("iframe") if in_a_notebook else page
        for name in ("softmax", "tanh"):
            frame.locator("svg [data-kernel]", has_text=f"{name}\n").first.click()
            playwright.expect(frame.locator("pre.source:visible")).to_contain_text(f"fn_{name}_")
        frame.get_by_text("Kernels and reasons").click()
        playwright.expect(frame.get_by_text("a library does it best").last).to_be_visible()
        frame.locator("tr[data-kernel]", has_text="softmax").click()
        playwright.expect(frame.locator("pre.source:visible")).to_contain_text("fn_softmax_")
    assert not surprises
