"""The manual's Python runs, and prints what its comments say."""

import re
from pathlib import Path

import pytest

import sparsejax as sj
from sparsejax import data, interop, lidar, linen, models, nn, quant

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
# Results, errors and a base class, which the reference describes beside what makes them.
NEVER_CALLED = {"Plan", "NeighborPlan", "BackendStatus", "Profile", "LayerProfile", "Int8", "FoldedNorm"}
NEVER_CALLED |= {"CapacityError", "GridError", "SparseModule", "Groups", "Scan", "Unit", "ScanError", "ScanWarning"}


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))


@pytest.mark.slow
@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda page: page.name)
def test_the_code_runs(page, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = code_of(page)
    exec(compile(code, str(page), "exec"), {"__name__": "__main__"})
    promised = re.findall(r"^\s*print\(.*\)  # (.*)$", code, re.MULTILINE)
    assert promised and capsys.readouterr().out.splitlines() == promised


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


def test_the_reference_covers_every_public_name():
    """A name needs an entry of its own, in the first column of a table. A mention elsewhere is not enough."""
    reference = (ROOT / "docs/reference.md").read_text()
    first_column = "\n".join(re.findall(r"^\|([^|]*)\|", reference, re.MULTILINE))
    entries, mentions = (set(re.findall(r"`(?:\w+\.)?([\w{}.]+)[`(]", text)) for text in (first_column, reference))
    public = [name for module in (sj, data, nn, linen, models, quant, interop, lidar) for name in module.__all__]
    names = {re.sub(r"[1-4]d$", "{1..4}d", name) for name in public}
    assert sorted(names - NEVER_CALLED - entries) == []
    assert sorted(NEVER_CALLED - mentions) == []
