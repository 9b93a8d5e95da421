"""One run of the command, from its options to its table."""

import functools
import os
import sys
import time
from typing import NamedTuple

import jax

import sparsejax as sj
from sparsejax.backends.gpu._devices import compute_capability
from sparsejax.backends.gpu._tile_table import Entry, TileTable
from sparsejax.cli._errors import Refusal
from sparsejax.cli._tune.bench import Bench
from sparsejax.cli._tune.launches import Launch, launches_of
from sparsejax.cli._tune.layers import Layer, described_layers, unet_specs
from sparsejax.cli._tune.options import GPU_BACKENDS, INTERPRETER, Options
from sparsejax.cli._tune.output import check_writable, write_table
from sparsejax.cli._tune.progress import Progress
from sparsejax.cli._tune.rejection import OutOfTime
from sparsejax.cli._tune.report import rejection_line, summary
from sparsejax.cli._tune.search import Search, Sizes, pinned
from sparsejax.cli._tune.sites import input_sites
from sparsejax.cli._tune.worker import Worker

INTERRUPTED = 130  # as a shell reports Ctrl-C
_ASSUMED_CAPABILITY = 80  # whose defaults the kernels take where there is no GPU


class _InWorker(NamedTuple):
    worker: Worker[Bench]

    def seconds(self, launch: Launch, sizes: Sizes) -> float:
        return self.worker.call(Bench.seconds, launch, sizes)

    def check_other_uses(self, launch: Launch, sizes: Sizes) -> None:
        self.worker.call(Bench.check_other_uses, launch, sizes)


def run(options: Options) -> int:
    """The exit status: 0 if there is a table and no default has failed."""
    start, limit = time.monotonic(), 60 * options.minutes
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # this process and the worker share the GPU
    backend, capability = _backend(options.backend), compute_capability()
    check_writable(options.out)
    layers = launches_of(_layers(options), options.passes, capability or _ASSUMED_CAPABILITY)
    device = "Pallas's interpreter" if backend == INTERPRETER else jax.devices()[0].device_kind
    print(
        f"Tuning on {device} with `{backend}`. Passes to tune: {len(layers)}. Ctrl-C keeps what is found.", flush=True
    )
    if backend == INTERPRETER:
        print("The interpreter's times say nothing about a GPU.", flush=True)

    with (
        Worker(functools.partial(Bench, backend, layers), start + limit) as worker,
        Progress(sys.stderr, start, limit) as progress,
    ):
        search = Search(list(layers), _InWorker(worker))
        ending, status = _follow(search, progress)
    entries = frozenset(Entry.of(each.work, pinned(each, choice.moved)) for each, choice in search.chosen.items())
    if entries:  # before anything is printed, since Ctrl-C also ends a `tee` that the output goes to
        write_table(options.out, TileTable(device, None if backend == INTERPRETER else capability, entries))
    print("", *summary(search, list(layers)), ending, sep="\n")
    if entries:
        print(f"Wrote {options.out}. Run your step inside `with sj.gpu_tiles({os.fspath(options.out)!r}):`.")
    else:
        print(f"error: no pass was timed, so {options.out} was not written", file=sys.stderr)
    if failures := [rejection_line(each) for each in search.rejections if not each.sizes]:
        advice = "These fail without any table too. Please report them, with what `sparsejax doctor` prints."
        print(*failures, f'{advice} backend="xla" avoids these kernels.', sep="\n", file=sys.stderr)
    return status or int(bool(failures) or not entries)


def _backend(wanted: str | None) -> str:
    status, names = sj.backend_status(), [wanted] if wanted else GPU_BACKENDS
    for name in names:
        if status[name].available:
            return name
    reasons = "; ".join(f"`{name}` cannot run, since {status[name].detail}" for name in names)
    raise Refusal("nothing to tune", f"{reasons}. To try the command without a GPU, add --backend {INTERPRETER}.")


def _layers(options: Options) -> list[Layer]:
    sites, specs = input_sites(options), options.layer or ([] if options.model else list(unet_specs()))
    with jax.default_device(_host()):
        try:
            layers = described_layers(specs, sites, options.dtype or "float32")
        except ValueError as error:  # a plan would pass one of the library's limits
            raise Refusal("--layer", error) from None
        if options.model:
            from sparsejax.cli._tune.saved_model import saved_layers

            layers += saved_layers(options.model, sites)
    return layers


def _host() -> jax.Device | None:
    """Where the plans are built, so that only the worker runs GPU kernels. Unpickling moves them to its GPU."""
    try:
        return jax.devices("cpu")[0]
    except RuntimeError:  # JAX_PLATFORMS has left it out
        return None


def _follow(search: Search, progress: Progress) -> tuple[str, int]:
    """Runs the search. Gives a sentence on how it ended, and the exit status that this calls for."""
    reported = 0
    try:
        for move in search.steps():
            for rejection in search.rejections[reported:]:
                progress.say(rejection_line(rejection))
            reported = len(search.rejections)
            progress.show(search.taken, search.taken + search.waiting, f"{move.size} for {move.launches[0]}")
    except OutOfTime:
        return f"The time ran out with {search.waiting} moves left to try; raise --minutes for those.", 0
    except KeyboardInterrupt:
        return f"Stopped with {search.waiting} moves left to try.", INTERRUPTED
    finally:
        for rejection in search.rejections[reported:]:
            progress.say(rejection_line(rejection))
    return "No further move helps.", 0
