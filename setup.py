"""Builds the native CPU kernels. Where that fails, the package installs without them."""

import importlib.metadata
import importlib.util
from pathlib import Path

from setuptools import Extension, setup

SOURCES = Path("sparsejax/backends/native/csrc")
FFI_HEADERS = Path(importlib.util.find_spec("jaxlib").submodule_search_locations[0]) / "include"

setup(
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
                *("-isystem", str(FFI_HEADERS)),
            ],
            language="c++",
            optional=True,
            py_limited_api=True,
        )
    ],
    include_package_data=False,  # the C++ sources belong in the source archive only
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
