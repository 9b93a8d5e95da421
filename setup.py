"""Builds the native CPU kernels. Where that fails, the package installs without them."""

import functools
import importlib.metadata
import importlib.util
import os
import sys
import sysconfig
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import LinkError

SOURCES = Path("sparsejax/backends/native/csrc")
FFI_HEADERS = Path(importlib.util.find_spec("jaxlib").submodule_search_locations[0]) / "include"
# Each of these holds every kernel. They start first, so that no core is left alone with one at the end.
LONGEST = ("avx512.cc", "avx2.cc", "portable.cc")
COMPILER_BYTES = 1 << 30  # about twice what GCC needs for one of those
CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
# The library uses nothing of Python, so one wheel serves every version. Free-threaded ones accept no such wheel.
STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")
# Python passes on its own target, often 10.9. Aligned `new`, and `std::get` in jaxlib's headers, need a later one.
TARGET = ["-mmacosx-version-min=10.14"] if sys.platform == "darwin" else []
OWN_CXX_LIBRARY = [
    *("-static-libstdc++", "-pthread"),
    *("-Wl,--exclude-libs,ALL", "-Wl,-Bsymbolic"),  # so that no other copy is mixed with it
    "-Wl,--gc-sections",  # its unused parts need a newer glibc
    "-Wl,-z,defs",  # one that is not whole fails now, and not when it is loaded
]


def job_count() -> int:
    """One compiler for each core, or as many as the memory holds."""
    if not hasattr(os, "sysconf"):
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if os.access(CONTAINER_LIMIT, os.R_OK) and (limit := CONTAINER_LIMIT.read_text().strip()).isdigit():
        memory = min(memory, int(limit))
    return max(1, min(cores, memory // COMPILER_BYTES))


def compile_in_parallel(compile_files: Callable[..., list[str]], sources: list[str], **options: object) -> list[str]:
    """The object files, in the sources' order. After a failure, the files that still wait are not started."""
    order = sorted(sources, key=lambda source: Path(source).name not in LONGEST)
    with ThreadPoolExecutor(job_count()) as pool:
        objects = dict(zip(order, pool.map(lambda source: compile_files([source], **options)[0], order), strict=True))
    return [objects[source] for source in sources]


def link_with_own_cxx_library(
    link: Callable[..., None], objects: list[str], output: str, *, extra_postargs: list[str], **options: object
) -> None:
    """Where the toolchain can. The libstdc++ that a program loads, as from conda, may be older than the compiler's."""
    try:
        link(objects, output, extra_postargs=[*extra_postargs, *OWN_CXX_LIBRARY], **options)
    except LinkError:
        print("sparsejax: linking again, with the system's shared C++ library")
        link(objects, output, extra_postargs=extra_postargs, **options)


class Build(build_ext):
    """Setuptools compiles the files of an extension in turn, and tries only one way to link them."""

    def build_extensions(self) -> None:
        compiler = self.compiler
        compiler.compile = functools.partial(compile_in_parallel, compiler.compile)
        compiler.link_shared_object = functools.partial(link_with_own_cxx_library, compiler.link_shared_object)
        super().build_extensions()


setup(
    cmdclass={"build_ext": Build},
    ext_modules=[
        Extension(
            "sparsejax.backends.native._compiled",
            sources=sorted(path.as_posix() for path in SOURCES.rglob("*.cc")),
            depends=sorted(path.as_posix() for path in SOURCES.rglob("*.h")),
            include_dirs=[SOURCES.as_posix()],
            define_macros=[("SPARSEJAX_JAXLIB_VERSION", f'"{importlib.metadata.version("jaxlib")}"')],
            # No -march: each instruction set is switched on in its own file and chosen at run time.
            extra_compile_args=[
                *("-std=c++17", "-O3", "-g0", "-ffp-contract=fast", "-fvisibility=hidden", "-Wno-psabi"),
                f"-isystem{FFI_HEADERS}",  # one word, so that a compiler cache can be told to ignore it
                *TARGET,
            ],
            extra_link_args=TARGET,
            language="c++",
            optional=True,
            py_limited_api=STABLE_ABI,
        )
    ],
    include_package_data=False,  # the C++ sources belong in the source archive only
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if STABLE_ABI else {},
)
