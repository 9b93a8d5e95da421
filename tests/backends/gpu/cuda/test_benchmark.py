"""What the GPU benchmark does when its jobs misbehave, which a toy run does not show."""

import argparse
import importlib.util
import json
import sys

from benchmarks import gpu


def script(side, *lines):
    return gpu.Job(side, "step", 1, ["-c", "\n".join(lines)])


def prints(seconds):
    return f"print({json.dumps({'case': 'a step', 'seconds': seconds})!r})"


def run(monkeypatch, capsys, *jobs):
    monkeypatch.setattr(sys, "argv", ["gpu", "--minutes", "0.1"])
    monkeypatch.setattr(gpu, "gpu_backends", lambda toy: ["pallas"])
    monkeypatch.setattr(gpu, "jobs", lambda args, backends: list(jobs))
    return gpu.main(), capsys.readouterr().out


def test_a_peer_that_hangs_or_crashes_costs_only_its_own_rows(monkeypatch, capsys):
    # The child keeps the pipe open, so the run ends only if that is killed too.
    hangs = script("spconv", prints(0.006), "import os, time", "os.fork()", "time.sleep(600)")
    status, report = run(
        monkeypatch, capsys, script("pallas", prints(0.002)), hangs, script("spconv_triton", "exit(3)")
    )
    assert status == 0 and "| a step | 2.000 | 6.000 | 3.00 |" in report
    assert "spconv, step: stopped after" in report and "spconv_triton, step: ended with status 3" in report


def test_a_failure_of_ours_fails_the_run_and_cancels_nothing(monkeypatch, capsys):
    status, report = run(monkeypatch, capsys, script("the suite", "exit(1)"), script("pallas", prints(0.002)))
    assert status == 1 and "| a step | 2.000 |" in report and "FAILED: the suite" in report


def test_a_hang_of_ours_and_a_failed_test_of_a_suite_that_is_cut_short_each_fail_the_run(monkeypatch, capsys):
    suite = script("the suite", "print('test_conv FAILED')", "import time; time.sleep(600)")._replace(part="tests")
    status, report = run(monkeypatch, capsys, script("pallas", "import time; time.sleep(600)"), suite)
    assert status == 1 and "test_conv FAILED" in report
    assert "FAILED: pallas, step: no figure at all" in report and "FAILED: the suite: see" in report


def test_our_step_comes_first_and_the_suite_names_files_that_exist(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: True)
    jobs = gpu.jobs(argparse.Namespace(toy=False, scans=None), ["pallas", "triton"])
    assert jobs[0][:2] == ("pallas", "step") and {job.side for job in jobs} > set(gpu.PEERS)
    assert all((gpu.ROOT / "tests" / name).exists() for name in gpu.SUITE)
