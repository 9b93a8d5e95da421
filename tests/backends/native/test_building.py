"""What `setup.py` asks for on other platforms, and what the library says where it does not load."""

import runpy
import sys
import sysconfig
from pathlib import Path

import pytest
import setuptools

SETUP = str(Path(__file__).parents[3] / "setup.py")


@pytest.fixture
def run_setup(monkeypatch):
    """Gives the script's names, and the arguments of its `setup`."""
    given = {}
    monkeypatch.setattr(setuptools, "setup", given.update)
    return lambda: runpy.run_path(SETUP) | given


@pytest.mark.parametrize("free_threaded", [0, 1])
def test_the_stable_abi_is_claimed_only_where_python_has_it(run_setup, monkeypatch, free_threaded):
    monkeypatch.setitem(sysconfig.get_config_vars(), "Py_GIL_DISABLED", free_threaded)
    given = run_setup()
    assert given["ext_modules"][0].py_limited_api == ("bdist_wheel" in given["options"]) == (not free_threaded)


def test_macos_gets_a_target_that_has_cxx17(run_setup, monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    (extension,) = run_setup()["ext_modules"]
    assert "-mmacosx-version-min=10.14" in set(extension.extra_compile_args) & set(extension.extra_link_args)
