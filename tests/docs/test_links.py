"""Every relative link in the Markdown files and the notebooks names an existing file and heading."""

import json
import re
from collections import Counter
from urllib.parse import unquote, urlsplit

import pytest
from support.pages import REPOSITORY, remove_code_blocks

PAGE_PATTERNS = ("*.md", "docs/**/*.md", "benchmarks/**/*.md", "notebooks/*.ipynb")
PAGES = sorted(path for pattern in PAGE_PATTERNS for path in REPOSITORY.glob(pattern))


def read_prose(path):
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".ipynb":
        cells = json.loads(text)["cells"]
        text = "\n\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown")
    return remove_code_blocks(text)


def list_anchors(path):
    """Return the anchors that GitHub gives the headings. A repeated heading gets the suffix -1, and so on."""
    headings = re.findall(r"^#+ (.*)$", read_prose(path), re.MULTILINE)
    slugs = (re.sub(r"[^\w\u0300-\u036f\- ]", "", heading.strip().lower()) for heading in headings)
    counts = Counter(slug.replace(" ", "-") for slug in slugs)
    return {*counts, *(f"{slug}-{index}" for slug, count in counts.items() for index in range(1, count))}


def list_broken_links(page):
    broken_links = []
    for link in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", read_prose(page))):
        url = urlsplit(unquote(link))
        if url.scheme:
            continue
        target = page.parent / url.path if url.path else page
        if not target.exists() or (url.fragment and url.fragment not in list_anchors(target)):
            broken_links.append(link)
    return broken_links


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(REPOSITORY).as_posix())
def test_links_resolve(page):
    assert list_broken_links(page) == []


def test_missing_file_and_missing_heading_are_reported(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# The `fast` κ̂\n```sh\n# comment\n```\n"
        "[a](#the-fast-κ̂) [b](page.md#comment) [c](other.md) [d](https://example.org/#x) `e[0](x)`",
        encoding="utf-8",
    )
    assert list_broken_links(page) == ["page.md#comment", "other.md"]
