"""The manual's examples work, its links lead somewhere, and it names everything that is public."""

import dataclasses
import importlib.util
import re
import shutil
from pathlib import Path

import pytest
import torch

import fuser
from fuser.aten.rules.registry import RULES
from fuser.options import MODES, TARGETS, Options
from fuser.tools.cli import main

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
RECIPES = ROOT / "docs/recipes.md"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def examples():
    for page in PAGES:
        for number, example in enumerate(blocks(page, "python") if page != RECIPES else (), 1):
            yield pytest.param(example, id=f"{page.relative_to(ROOT)}-{number}")


@pytest.mark.parametrize("example", list(examples()))
def test_python_examples_run(example, tmp_path, monkeypatch, fresh_dynamo):
    monkeypatch.chdir(tmp_path)
    before = fuser.stats().graphs
    exec(example, {})
    assert fuser.stats().graphs > before


RECIPE_LIBRARIES = "sentence_transformers", "lightning", "accelerate", "peft"


@pytest.mark.slow  # Importing these libraries takes most of their 45 seconds.
@pytest.mark.parametrize(("position", "library"), list(enumerate(RECIPE_LIBRARIES)))
def test_recipes_run(position, library, run_script, tmp_path, monkeypatch):
    """Each in a process of its own, since these libraries keep global state. A recipe compares itself with eager."""
    if not importlib.util.find_spec(library):
        pytest.skip(f"needs {library}, from the extra 'slow'")
    recipes = blocks(RECIPES, "python")
    assert len(recipes) == len(RECIPE_LIBRARIES) and library in recipes[position]
    monkeypatch.chdir(tmp_path)
    run_script(recipes[position], HF_HUB_OFFLINE="1")


def test_a_frozen_model_sees_a_write_through_data_once_it_is_marked(fresh_dynamo):
    """The remedy that the manual gives for swapping adapters. The write misses both ends of the weight."""
    (remedy,) = (block for block in blocks("docs/inference.md", "py") if "increment_version" in block)
    model, x = torch.nn.Sequential(torch.nn.Conv2d(8, 8, 3), torch.nn.BatchNorm2d(8)).eval(), torch.randn(2, 8, 6, 6)
    fast = fuser.compile(model, freeze=True, dynamic=False)
    with torch.no_grad():
        fast(x)
        graphs = fuser.stats().graphs
        model[0].weight.data[4] += 1
        exec(remedy, {"torch": torch, "model": model})
        torch.testing.assert_close(fast(x), model(x), rtol=1e-4, atol=1e-4)
    assert fuser.stats().graphs == graphs


def test_the_code_for_adding_an_op_fuses_that_op(run_script, tmp_path):
    """It is added to a copy of the source, which the script beside that copy imports."""
    assert not {"special_spherical_bessel_j0", "nextafter"} & RULES.keys(), "the page needs ops that do not fuse yet"
    shutil.copytree(ROOT / "fuser", tmp_path / "fuser")
    rule, _, _, primitive, primitives_rule, _ = blocks("docs/internals/adding-an-op.md", "py")
    for name, code in [
        ("aten/rules/special.py", rule),
        ("graph/primitives/elementwise.py", primitive),
        ("aten/rules/pointwise.py", primitives_rule),
    ]:
        with (tmp_path / "fuser" / name).open("a") as source:
            source.write(code)
    run_script("""
        import torch
        import fuser

        def f(x):
            return torch.special.spherical_bessel_j0(x * 2), x.nextafter(-x)

        x = torch.tensor([0.0, 1.0, -3.0, torch.inf, torch.nan])
        assert "unfused ops: 0" in str(fuser.explain(f, (x,)))
        ratio, neighbour = fuser.compile(f)(x)
        torch.testing.assert_close(ratio, f(x)[0], equal_nan=True)
        torch.testing.assert_close(neighbour, f(x)[1], equal_nan=True, rtol=0, atol=0)
    """)


def test_the_example_of_graph_text_runs():
    gate, value, count = fuser.build(blocks("docs/graphs.md", "text")[0])(torch.randn(3, 8), torch.ones(8), 0.5)
    assert (gate.shape, value.shape, count) == ((3, 4), (3, 4), 6)


def test_the_example_of_blocks_in_text_runs():
    stack = fuser.build("graph():\n tape = new_stack()\n return tape")()
    rows, top = fuser.build(blocks("docs/graphs.md", "text")[1])(torch.zeros(3, 2), stack)
    assert (rows.shape, top.tolist(), len(stack)) == ((12, 2), [[1, 1]] * 3, 2)


def test_the_reference_names_everything_public():
    names = [
        *(f"fuser.{name}" for name in fuser.__all__),
        *(f"`{field.name}`" for record in (Options, fuser.stats()) for field in dataclasses.fields(record)),
        *(f'`"{name}"`' for name in (*MODES, *TARGETS)),
        *(f"`fuserc {command}" for command in main._EXAMPLES),
    ]
    reference = (ROOT / "docs/api.md").read_text()
    assert [name for name in names if name not in reference] == []


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def leads_somewhere(page, name, anchor):
    path = page.parent / name if name else page
    if not anchor or not path.exists():
        return path.exists()
    titles = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def test_links_lead_to_files_and_headings():
    pages = [*PAGES, *ROOT.glob("tests/**/*.md")]
    links = [(page, *link) for page in pages for link in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", prose(page))]
    assert links
    assert [link for link in links if not leads_somewhere(*link)] == []


def test_the_files_that_pages_and_source_name_exist():
    """Paths in backquotes in the manual, and pages of the manual in comments and messages."""
    in_pages = r"`((?:fuser|runtime|symbolic|tests|examples)/[\w/.-]*)`"
    named = {name for page in PAGES for name in re.findall(in_pages, prose(page))}
    for folder in ("fuser", "runtime", "symbolic", "examples", "tests"):
        for source in (ROOT / folder).rglob("*.py"):
            named.update(re.findall(r"\bdocs/[\w/-]+\.md", source.read_text()))
    assert named
    assert sorted(name for name in named if not (ROOT / name).exists()) == []
