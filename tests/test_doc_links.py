"""Every link between the pages, and every page that the code names, leads somewhere."""

import re

import pytest

from support.processes import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchors(target).count(anchor) == 1)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_relative_link_leads_to_one_place(page):
    links = re.findall(r"\]\((?!\w+://)([^)]+)\)", prose(page))
    assert [link for link in links if not resolves(page, link)] == []


def test_the_readme_lists_every_page():
    table = (ROOT / "README.md").read_text().partition("\n## Documentation\n")[2]
    pages = {f"docs/{page.name}" for page in ROOT.glob("docs/*.md")}
    assert set(re.findall(r"docs/[\w-]+\.md", table)) == pages


def test_the_pages_that_the_code_names_exist():
    named = {
        name
        for folder in ROOT.iterdir()
        if not folder.name.startswith(".")
        for file in folder.rglob("*.py")
        for name in re.findall(r"docs/[\w-]+\.md", file.read_text())
    }
    assert named and {name for name in named if not (ROOT / name).exists()} == set()


@pytest.mark.parametrize("name", ["docs/architecture.md", "docs/decoding.md", "CONTRIBUTING.md"])
def test_the_source_files_that_a_page_names_exist(name):
    files = [str(path) for path in ROOT.glob("[a-z]*/**/*.*")]
    named = set(re.findall(r"`([\w/]+(?:/|\.py|\.c))`", prose(ROOT / name)))
    named -= {"conversion_mapping.py"}  # transformers' own
    assert {path for path in named if not any(f"/{path}" in file for file in files)} == set()
