"""`python -m sparsejax doctor`."""

import threading
from multiprocessing.pool import ThreadPool

import jax
import pytest

import sparsejax as sj
from sparsejax.backends import reference
from sparsejax.backends._backend import Backend, always_available
from sparsejax.backends._registry import registered
from sparsejax.cli import _checks, _doctor, main


def table(report):
    header, _, *rows = (line.strip("|").split("|") for line in report.splitlines() if line.startswith("|"))
    return {row[0].strip(): {b.strip(): c.strip() for b, c in zip(header[1:], row[1:], strict=True)} for row in rows}


@pytest.mark.slow
def test_the_report_on_this_machine(monkeypatch, capsys):
    """`.ci/run` has the whole command. This leaves out the slowest backend and most checks."""
    status = {name: each for name, each in sj.backend_status().items() if name != "pallas-interpret"}
    monkeypatch.setattr(sj, "backend_status", lambda: status)
    monkeypatch.setattr(_doctor, "CHECKS", {"int8": _checks.CHECKS["int8"]})
    assert main(["doctor"]) == 0
    report = capsys.readouterr().out
    rows = table(report)
    assert rows["int8"] == {name: "ok" for name, each in status.items() if each.available} | {"reference": "ran"}
    assert float(rows["layer, ms"]["xla"]) > 0 and f"jax {jax.__version__}" in report


def test_a_wrong_a_broken_and_a_hung_backend_are_each_reported(monkeypatch, capsys):
    def off_by_a_hundredth(*operands, **parameters):
        return reference.kernel_grad(*operands, **parameters) * 1.01

    with registered(Backend("wrong", always_available, lambda: {reference.kernel_grad: off_by_a_hundredth}, None)):
        results = {name: _checks.results_of("float32", name) for name in ("native", "reference", "wrong")}
    released = threading.Event()

    def results_of(check, backend):
        if backend == "broken":
            raise RuntimeError("no kernel image")
        return released.wait() if backend == "hung" else results[backend]

    status = dict.fromkeys([*results, "broken", "hung"], sj.BackendStatus(True, "here"))
    monkeypatch.setattr(sj, "backend_status", lambda: status)
    monkeypatch.setattr(_doctor, "CHECKS", {"float32": _checks.CHECKS["float32"]})
    monkeypatch.setattr(_doctor, "results_of", results_of)
    monkeypatch.setattr(_doctor, "_worker", lambda backend: ThreadPool(1))
    monkeypatch.setattr(_doctor, "_UNTIMED", status)
    monkeypatch.setattr(_doctor, "_CHECKS_END", 3)
    assert main(["doctor"]) == 1
    released.set()
    report = capsys.readouterr().out
    assert list(table(report)["float32"].values()) == ["ok", "ran", "WRONG", "ERROR", "no result"]
    assert "`wrong`, float32: result 2 is off by" in report and "RuntimeError: no kernel image" in report


def test_a_command_is_needed(capsys):
    with pytest.raises(SystemExit, match="2"):
        main([])
    assert "required: command" in capsys.readouterr().err
