"""The CPU backend: C++ kernels, called through `jax.ffi`."""

from sparsejax.backends import xla
from sparsejax.backends._backend import Backend, Call, why_not_custom_kernels
from sparsejax.backends.native import _calls, _library


def _why_unavailable(call: Call | None) -> str | None:
    if call is not None and (reason := why_not_custom_kernels(call)):
        return reason
    if call is not None and call.platform != "cpu":
        return "the program is not being compiled for a CPU"
    return _library.load_problem()


BACKEND = Backend(
    "native",
    _why_unavailable,
    lambda: _calls.table(_library.instruction_sets()[-1]),
    fallback=xla.BACKEND,
    runs_on=lambda: f"CPU, {_library.instruction_sets()[-1]}",
    automatic=True,
    takes_batches=True,
)
