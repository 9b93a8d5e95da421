"""What our lowering refuses, and when it waits for its kernels. `cuda/test_primitives.py` runs what it accepts."""

import re
import threading
import zlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from pallas_kernels.pallas import blocks, probe
from sparsejax._core import lowering_end
from sparsejax.backends.gpu import _compilers
from sparsejax.backends.gpu.triton import _compiling
from sparsejax.backends.gpu.triton._kernel import Compiled
from sparsejax.backends.gpu.triton._printer import PRIMITIVES
from support.lowering import lower_for_cuda, lower_for_gpu, stand_in_for_triton

REFUSED = {
    "the primitive sin": jnp.sin,
    "the primitive rem in float32": lambda x: lax.rem(x, x),
    "the primitive log in bfloat16": lambda x: jnp.log(x.astype(jnp.bfloat16)),
    "the primitive convert_element_type in int16": lambda x: x.astype(jnp.int16),
    "the primitive convert_element_type from int32 to bfloat16": lambda x: x.astype(jnp.int32).astype(jnp.bfloat16),
    "the primitive cond": lambda x: lax.cond(x.max() > 0, jnp.abs, jnp.negative, x),
    "the primitive scan": lambda x: lax.fori_loop(0, 3, lambda step, x: x * x, x),
    "the primitive cumsum in reverse": lambda x: lax.cumsum(x.astype(jnp.int32), reverse=True),
    "the primitive select_n with no choice of two": lambda x: lax.select_n(x.astype(jnp.int32), x, -x, x * x),
    "the primitive dot_general for no product of two": lambda x: lax.dot_general(x, x, (((1,), (1,)), ((0,), (0,)))),
    "the primitive dot_general with sums in bfloat16": lambda x: x.astype(jnp.bfloat16) @ x.astype(jnp.bfloat16),
    "the primitive dot_general with an algorithm": lambda x: jnp.dot(
        x, x, precision=lax.DotAlgorithmPreset.F32_F32_F32
    ),
    "a while loop that is no fori_loop": lambda x: lax.while_loop(
        lambda state: state[0] < state[1], lambda state: (state[0] + 2, state[1] + 0, state[2] * x), (0, 9, x)
    )[2],
}


@pytest.mark.parametrize("what", REFUSED)
def test_anything_else_is_refused_by_name(what):
    def program(in_ref, out_ref):
        side = blocks.span(0, 16, 16)
        blocks.store(out_ref, side, side, jnp.broadcast_to(REFUSED[what](blocks.load(in_ref, side, side)), (16, 16)))

    matrix = jax.ShapeDtypeStruct((16, 16), np.float32)
    with pytest.raises(NotImplementedError, match=f"sparsejax_odd cannot be lowered to Triton: it uses {what}"):
        lower_for_cuda(lambda x: blocks.call(program, "odd", matrix, (1,), _compilers.triton())(x), matrix)


def test_the_manual_lists_the_primitives():
    page = (Path(__file__).parents[3] / "docs/gpu-lowering.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| (`.*`) \| (.*) \|$", page.partition("## Primitives")[2].partition("\n## ")[0], re.MULTILINE)
    listed = {name: dtypes for names, dtypes in rows for name in re.findall(r"`(\w+)`", names)}
    assert {name: set(re.findall(r"bool|\w+\d", dtypes)) for name, dtypes in listed.items()} == {
        name: set(map(str, dtypes)) for name, dtypes in PRIMITIVES.items()
    }


def copies(*vectors):
    return [probe.copy(each, _compilers.triton()) for each in vectors]


@pytest.mark.parametrize(("announced", "started_by_then"), [(True, [2, 2]), (False, [1, 2])])
def test_every_kernel_is_started_before_any_is_waited_for(monkeypatch, announced, started_by_then):
    """Unless JAX has not said that it is lowering, as when it partitions a program."""
    counts = []
    if not announced:
        monkeypatch.setattr(lowering_end, "_EVENT", "another")
    with stand_in_for_triton() as started, pytest.MonkeyPatch.context() as patch:
        compiled = _compiling.compiled
        patch.setattr(_compiling, "compiled", lambda kernel: counts.append(len(started)) or compiled(kernel))
        text = lower_for_gpu(lambda *vectors: copies(*vectors), np.ones(3, "f"), np.ones(3, "i"))
    assert counts == started_by_then and text.count("@triton_sparsejax_copy") == 2


def test_a_lowering_that_fails_waits_for_nothing_and_spoils_no_later_one():
    with stand_in_for_triton() as started, pytest.MonkeyPatch.context() as patch:
        patch.setattr(_compiling, "compiled", lambda kernel: pytest.fail("it waited"))
        patch.setattr(_compiling, "start", lambda kernel: started.append(kernel) if not started else 1 / 0)
        with pytest.raises(ZeroDivisionError):
            lower_for_gpu(lambda *vectors: copies(*vectors), np.ones(3, "f"), np.ones(3, "i"))
    try:
        raise KeyError
    except KeyError:  # an error that is being handled is not the lowering's
        assert "uncompiled" not in lower_for_cuda(lambda vector: copies(vector), np.ones(3, "f"))


def test_threads_lower_at_once():
    both_inside, texts = threading.Barrier(2, timeout=60), []

    def lower(size):
        texts.append(lower_for_gpu(lambda vector: copies(vector), np.ones(size, "f")))

    with stand_in_for_triton(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(_compiling, "start", lambda kernel: both_inside.wait())
        threads = [threading.Thread(target=lower, args=(size,)) for size in (3, 99)]
        [each.start() for each in threads]
        [each.join() for each in threads]
    assert ["@triton_sparsejax_copy" in text for text in texts] == [True, True]


def test_a_launch_takes_the_places_of_the_marks():
    """300 is `ac 02` in a protocol buffer, and the marks count up from `80 fc f0 d2 07`."""
    marks = [bytes([0x80 + index]) + bytes.fromhex("fcf0d207") for index in range(4)]
    launch = Compiled("target", True, b"PTX" + b"-".join(marks)).launch([300, 2], [2**31 - 1])
    numbers = "ac82808000", "8280808000", "8180808000", "ffffffff07"
    assert zlib.decompress(launch) == b"PTX" + b"-".join(map(bytes.fromhex, numbers))
    with pytest.raises(RuntimeError, match="describes a launch in a way that sparsejax does not know"):
        Compiled("target", True, b"".join(marks[:3])).launch([1], [1])
