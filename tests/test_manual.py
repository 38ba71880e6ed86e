"""The manual keeps in step with the code."""

import json
import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


def flags_in(text):
    return set(re.findall(r"`(--?[a-z][a-z-]*)[ `]", text))


def test_the_reference_has_every_magic_with_exactly_its_flags(nb):
    common, *sections = re.split(r"(?m)^## ", (ROOT / "docs/magics.md").read_text())
    documented = {
        name: flags_in(common) | flags_in(section)
        for section in sections
        for name in re.findall(r"`%+(\w+)", section.partition("\n")[0])
    }
    real = {
        name: set(magic.parser._option_string_actions)
        for name, magic in nb.shell.magics_manager.magics["line"].items()
        if getattr(magic, "__module__", "").startswith("kernelext.")
    }
    documented["jaxpr"].remove("--eager")  # as the section that it shares with the others says
    assert documented == real
    assert set(re.findall(r"`%+(\w+)", PAGES[0].read_text())) >= real.keys()


def markdown_of(page):
    if page.suffix == ".md":
        return page.read_text()
    cells = json.loads(page.read_text())["cells"]
    return "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown")


def test_the_readme_links_to_every_page():
    readme = PAGES[0].read_text()
    assert not [page for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme]


def test_the_code_names_only_pages_that_exist():
    folders = ("kernelext", "benchmarks", "hardware")
    code = "".join(path.read_text() for each in folders for path in (ROOT / each).rglob("*.py"))
    named = re.findall(r"docs/[\w/-]+\.md", code)
    assert named
    assert not [name for name in named if not (ROOT / name).exists()]


@pytest.mark.parametrize("page", PAGES + NOTEBOOKS, ids=lambda page: page.name)
def test_the_links_of_a_page_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", markdown_of(page))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_the_architecture_names_only_files_that_exist_and_every_folder():
    page = (ROOT / "docs/architecture.md").read_text()
    paths = set(re.findall(r"`(\w+/[\w/.]*|api\.py)`", page)) - {"kernelext/"}
    assert not [p for p in paths if not ((ROOT / "kernelext" / p).exists() or (ROOT / p).exists())]
    assert {f"{path.parent.name}/" for path in ROOT.glob("kernelext/*/__init__.py")} <= paths


def test_the_example_for_ci_passes_and_can_fail(tmp_path):
    examples = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/estimates.md").read_text())
    (code,) = [each for each in examples if "def test_" in each]
    (path := tmp_path / "guard.py").write_text(code)
    runpy.run_path(str(path))["test_the_training_step_suits_an_l4"]()
    larger = code.replace("32768", "327680").replace("<= 40", "<= 400")
    path.write_text(larger.replace('"l4")', '"l4", eager=True)'))
    with pytest.raises(AssertionError, match="more than l4 has"):
        runpy.run_path(str(path))["test_the_training_step_suits_an_l4"]()
