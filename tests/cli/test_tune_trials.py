"""How `sparsejax tune` checks a choice against `xla`, and outlives one that crashes or hangs."""

import functools
import multiprocessing
import operator
import os
import signal
import time

import jax.numpy as jnp
import numpy as np
import pytest

from sparsejax._core import timing
from sparsejax.backends import reference, xla
from sparsejax.backends._backend import Backend, always_available
from sparsejax.backends._registry import registered
from sparsejax.cli._tune import bench
from sparsejax.cli._tune.launches import launches_of
from sparsejax.cli._tune.layers import described_layers
from sparsejax.cli._tune.options import layer_spec
from sparsejax.cli._tune.rejection import OutOfTime, Rejected
from sparsejax.cli._tune.worker import Worker
from support.tuning import fail_to_compile


def test_a_links_time_leaves_out_what_the_links_share(monkeypatch):
    monkeypatch.setattr(timing, "seconds_each", lambda call: 7 + 0.25 * len(call()))
    assert timing.Chain(lambda length, x: [x] * length, np.float32(0)).seconds_a_link() == 0.25


def warps_of(call):
    (entry,) = dict(call.tiles)["table"].entries
    return dict(entry.sizes).get("warps")


def kernel_grad(call, *operands, groups):
    if warps_of(call) == 16:
        raise RuntimeError("Shared memory size\nlimit exceeded")
    error = {1: 1, 2: jnp.nan}.get(warps_of(call), 0)
    return reference.kernel_grad(call, *operands, groups=groups).at[1, 0, 1].add(error)


def conv(call, features, kernel, weights, epilogue, edges, *, groups):
    return reference.conv(call, features, kernel, weights, epilogue, edges, groups=groups) + int(
        not epilogue.only_shifts
    )


def measured_conv(call, *operands, groups):
    rows, moments = reference.measured_conv(call, *operands, groups=groups)
    return rows, moments._replace(var=moments.var * (1.1 if warps_of(call) == 1 else 1))


@pytest.fixture
def faulty(monkeypatch):
    """A bench whose kernels go wrong for some numbers of warps, and a layer's forward pass and kernel gradient."""
    monkeypatch.setattr(timing.Chain, "seconds_a_link", lambda _: 0.25)
    monkeypatch.setattr(bench, "LENGTHS", (1, 2))
    table = {reference.kernel_grad: kernel_grad, reference.conv: conv, reference.measured_conv: measured_conv}
    layers = launches_of(sample_layers(), ["forward", "kernel_grad"], 80)
    with registered(Backend("faulty", always_available, lambda: table, xla.BACKEND)):
        yield bench.Bench("faulty", layers), *layers


@functools.cache
def sample_layers():
    return described_layers([layer_spec("2:4,kernel=3x1")], np.argwhere(np.ones((9, 5, 1))), "bfloat16")


def test_one_wrong_number_a_nan_and_a_failure_to_compile_are_each_rejected(faulty):
    trials, _, launch = faulty
    assert trials.seconds(launch, {}) == 0.25
    for warps in (1, 2):
        with pytest.raises(Rejected, match="differs from xla in 1 of 24 numbers") as caught:
            trials.seconds(launch, {"warps": warps})
        assert caught.value.has_run
    with pytest.raises(Rejected, match=r"not compile \(RuntimeError: Shared memory size limit exceeded\)") as caught:
        trials.seconds(launch, {"warps": 16})
    assert not caught.value.has_run


def test_a_forward_pass_is_checked_with_its_moments_and_with_a_frozen_norm(faulty):
    trials, launch, _ = faulty
    with pytest.raises(Rejected, match="moments differ"):
        trials.seconds(launch, {"warps": 1})
    with pytest.raises(Rejected, match="differs from xla in 180 of 180"):
        trials.check_other_uses(launch, {})


@pytest.mark.slow
def test_a_worker_is_replaced_after_a_crash_or_an_error_but_not_after_a_failure_to_compile():
    """Its state is its process's id."""
    with Worker(os.getpid, time.monotonic() + 600) as worker:
        first = worker.call(int)
        with pytest.raises(Rejected, match="too wide"):
            worker.call(fail_to_compile)
        assert worker.call(int) == first != os.getpid()
        with pytest.raises(Rejected, match=r"crashed its process \(signal 9"):
            worker.call(os.kill, signal.SIGKILL)
        second = worker.call(int)
        with pytest.raises(Rejected, match=r"it failed \(ZeroDivisionError"):
            worker.call(operator.truediv, 0)
        assert second != first and not is_alive(second)


@pytest.mark.parametrize(("limit", "patience", "error"), [(600, 0.1, Rejected), (0.1, 600, OutOfTime)])
def test_a_trial_that_hangs_is_ended(limit, patience, error):
    with Worker(functools.partial(int, 600), time.monotonic() + limit, patience) as worker:
        with pytest.raises(error):
            worker.call(time.sleep)
        assert not multiprocessing.active_children()


def is_alive(process_id):
    return process_id in [child.pid for child in multiprocessing.active_children()]
