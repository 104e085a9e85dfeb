"""The manual's examples work."""

import re
from pathlib import Path

import pytest
import torch

import fuser

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [str(path.relative_to(ROOT)) for path in PAGES if blocks(path, "python")])
def test_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = fuser.stats().graphs
    for example in blocks(page, "python"):
        exec(example, {})
    assert fuser.stats().graphs > before


def test_the_example_of_graph_text_runs():
    gate, value, count = fuser.build(blocks("docs/graphs.md", "text")[0])(torch.randn(3, 8), torch.ones(8), 0.5)
    assert (gate.shape, value.shape, count) == ((3, 4), (3, 4), 6)


def test_the_example_of_blocks_in_text_runs():
    stack = fuser.build("graph():\n tape = new_stack()\n return tape")()
    rows, top = fuser.build(blocks("docs/graphs.md", "text")[1])(torch.zeros(3, 2), stack)
    assert (rows.shape, top.tolist(), len(stack)) == ((12, 2), [[1, 1]] * 3, 2)


def test_links_lead_to_files_and_headings():
    def anchors(path):
        titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
        return [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in titles]

    def leads_somewhere(page, name, anchor):
        path = page.parent / name if name else page
        return path.exists() and (not anchor or anchor in anchors(path))

    links = [(page, *link) for page in PAGES for link in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text())]
    assert links
    assert not [link for link in links if not leads_somewhere(*link)]
