"""Runs ONNX files in the runtimes of `.ci/runtimes.txt`. They get a process of their own, which is this script."""

import atexit
import functools
import os
import pickle
import subprocess
import sys
from pathlib import Path

FOLDER = Path(sys.prefix) / "runtimes"


class Failure(Exception):
    """The runtime raised an error."""


@functools.lru_cache(2)
def session_of(file):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 2, 3
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(file, options)


def in_onnxruntime(file, inputs):
    return session_of(file).run(None, inputs)


def onnxruntime_version():
    import onnxruntime

    return onnxruntime.__version__


def in_openvino(file, inputs, threads):
    import openvino

    core = openvino.Core()
    compiled = core.compile_model(core.read_model(file), "CPU", {"INFERENCE_NUM_THREADS": threads})
    return list(compiled(inputs).to_tuple())


def elsewhere(function, *arguments):
    """The result of one of the functions above, in the other process."""
    process = _process()
    pickle.dump((function.__name__, arguments), process.stdin)
    process.stdin.flush()
    result, error = pickle.load(process.stdout)
    if error:
        raise Failure(error)
    return result


@functools.cache
def _process():
    assert FOLDER.is_dir(), f"{FOLDER} is missing; `make onnx-check` installs it"
    command, environment = [sys.executable, "-P", __file__], os.environ | {"PYTHONPATH": str(FOLDER)}
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
    atexit.register(process.communicate)
    return process


def _serve():
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a runtime may print
    while sys.stdin.buffer.peek():
        name, arguments = pickle.load(sys.stdin.buffer)
        try:
            reply = globals()[name](*arguments), None
        except Exception as error:
            reply = None, repr(error)
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    _serve()
