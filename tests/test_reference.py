"""Each public function, class and method documents every argument, and the examples in its docstring run."""

import dataclasses
import doctest
import inspect
import re
import textwrap
import typing

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import sparsejax as sj
from sparsejax import data, interop, lidar, linen, models, nn, quant

MODULES = (sj, data, nn, linen, models, quant, interop, lidar)
# What an example may use without importing it.
NAMES = {"jax": jax, "jnp": jnp, "np": np, "nnx": nnx, "sj": sj}
NAMES |= {module.__name__.removeprefix("sparsejax."): module for module in MODULES[1:]}


def our_members(kind):
    """What a class defines or inherits from the library."""
    ours = [base for base in reversed(kind.__mro__) if base.__module__.startswith("sparsejax")]
    return {name: member for base in ours for name, member in vars(base).items()}


def public_things():
    """Functions, classes, methods and properties, each once, by dotted name."""
    paths = {}
    for module in MODULES:
        for name in module.__all__:
            value = getattr(module, name)
            paths[value] = f"{module.__name__}.{name}"
            for key, member in our_members(value).items() if inspect.isclass(value) else ():
                public = key in ("__call__", "__add__") or not key.startswith("_")
                if public and (inspect.isfunction(member) or isinstance(member, property)):
                    paths.setdefault(member, f"{paths[value]}.{key}")
    return {path: value for value, path in paths.items()}


def own_docstring(value):
    return inspect.cleandoc((vars(value).get("__doc__") if inspect.isclass(value) else value.__doc__) or "")


def entries(docstring, heading):
    """The names in a section whose entries read `name: text` or `first, second: text`."""
    section = re.search(rf"^{heading}:\n((?: +.*\n?)+)", docstring, re.MULTILINE)
    heads = re.findall(r"^(\*{0,2}\w+(?:, \w+)*): \S", textwrap.dedent(section[1]), re.MULTILINE) if section else []
    return {name.lstrip("*") for head in heads for name in head.split(", ")}


def arguments(function):
    """The names that a caller can pass, including those that `**options: Unpack[...]` stands for."""
    names = set()
    for name, parameter in inspect.signature(function).parameters.items():
        if typing.get_origin(parameter.annotation) is typing.Unpack:
            names |= set(typing.get_args(parameter.annotation)[0].__annotations__)
        elif name != "self":
            names.add(name)
    return names


THINGS = public_things()
WITH_EXAMPLES = {path: value for path, value in THINGS.items() if ">>>" in own_docstring(value)}


@pytest.mark.parametrize("path", THINGS)
def test_every_argument_is_documented(path):
    value, docstring = THINGS[path], own_docstring(THINGS[path])
    assert docstring
    if inspect.isclass(value) and dataclasses.is_dataclass(value) and not entries(docstring, "Args"):
        # The library builds these, and users read them.
        fields = {field.name for field in dataclasses.fields(value) if not field.name.startswith("_")}
        assert fields <= entries(docstring, "Attributes")
    elif not isinstance(value, property):
        function = our_members(value).get("__init__") if inspect.isclass(value) else value
        assert entries(docstring, "Args") == (arguments(function) if function else set())


@pytest.mark.parametrize("path", WITH_EXAMPLES)
def test_the_examples_run(path):
    examples = doctest.DocTestParser().get_doctest(own_docstring(THINGS[path]), dict(NAMES), path, None, None)
    report = []
    result = doctest.DocTestRunner(verbose=False).run(examples, out=report.append)
    assert result.attempted and not result.failed, "".join(report)


def test_the_main_entry_points_have_examples():
    main = ["make_grid", "sparse_tensor", "collate", "voxelize", "Grid.lookup", "check", "prune", "batch_norm"]
    main += ["submanifold_plan", "conv_plan", "conv_transpose_plan", "Plan.inverse", "conv", "max_pool"]
    main += ["point_plan", "neighbor_conv"]
    main += ["nn.SubMConv3d", "nn.SparseConv3d", "nn.SparseConvTranspose3d", "nn.SparseInverseConv3d", "nn.BatchNorm"]
    main += ["nn.Sequential", "nn.fit_capacities", "models.UNet", "quant.quantize", "interop.load_state_dict"]
    assert {f"sparsejax.{name}" for name in main} <= set(WITH_EXAMPLES)
