"""Runs the Python blocks of each page, in order, in a folder of sample files."""

import random
import re

import pytest

from ..support.data import ROOT, noise, write

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if python_blocks(page)], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch, server):
    for number in range(8):
        write(tmp_path / "web" / f"{number:02d}.jsonl.zst", noise(random.Random(number), 40))
        write(tmp_path / "books" / f"{number:02d}.jsonl.gz", noise(random.Random(-number), 10, words=100))
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    for block in python_blocks(page):
        exec(compile(block.replace("https://example.org", server.url), page.name, "exec"), namespace)
    assert "sf" in namespace


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    text = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", text)
    assert [target for target in targets if not (page.parent / target).exists()] == []
