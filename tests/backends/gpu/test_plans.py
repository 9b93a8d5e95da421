"""Grids and plans in Pallas's interpreter."""

import pytest

import sparsejax as sj
from pallas_kernels.pallas import compaction, sites
from support.gpu_cases import PLAN_CASES, check_plans


@pytest.mark.slow
@pytest.mark.parametrize("name", PLAN_CASES)
def test_the_same_plans_and_faults_as_on_the_cpu(name):
    with sj.default_backend("pallas-interpret"):
        check_plans(name)


@pytest.mark.slow
def test_more_tiles_than_programs(monkeypatch):
    """With tiles of four entries, a small grid takes every loop that one of millions of sites does."""
    monkeypatch.setattr(compaction, "TILE", 4)
    monkeypatch.setattr(sites, "_MOST_BOXES", 5)
    with sj.default_backend("pallas-interpret"), sj.gpu_tiles(warps=1):  # so that no cached trace is used
        check_plans("3 axes")
