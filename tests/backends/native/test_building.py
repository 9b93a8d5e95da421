"""What `setup.py` asks for on other platforms, and what the library says where it does not load."""

import ctypes
import runpy
import sys
import sysconfig
from pathlib import Path

import pytest
import setuptools
from setuptools.errors import LinkError

from sparsejax.backends.native import _library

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


@pytest.mark.parametrize("has_static_library", [True, False])
def test_the_shared_cxx_library_is_the_second_choice(run_setup, has_static_library):
    linked = []

    def link(objects, output, extra_postargs):
        if "-static-libstdc++" in extra_postargs and not has_static_library:
            raise LinkError("cannot find -lstdc++")
        linked.append(extra_postargs[:2])

    run_setup()["link_with_own_cxx_library"](link, ["a.o"], "a.so", extra_postargs=["-g0"])
    assert linked == [["-g0", "-static-libstdc++"] if has_static_library else ["-g0"]]


@pytest.mark.parametrize(
    ("error", "remedy"),
    [
        ("libstdc++.so.6: version `GLIBCXX_3.4.30' not found (required by a.so)", "conda-forge libstdcxx-ng"),
        ("libstdc++.so.6: version `CXXABI_1.3.15' not found (required by a.so)", "conda-forge libstdcxx-ng"),
        ("libc.so.6: version `GLIBC_2.32' not found (required by a.so)", "built on a newer Linux"),
        ("a.so: file too short", "); reinstall sparsejax"),
    ],
)
def test_a_library_that_does_not_load_says_what_helps(monkeypatch, error, remedy):
    def refuse(path):
        raise OSError(error)

    monkeypatch.setattr(ctypes, "CDLL", refuse)
    problem = _library._load.__wrapped__()
    assert error in problem and remedy in problem
