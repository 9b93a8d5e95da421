"""Reads, damages and interrupts what the library and the command store."""

import json
import os
import shutil
import sys

import numpy as np

# The built-in functions after which the disk may be different.
_WRITING = {"mkdir", "open", "write", "seek", "flush", "close", "__exit__", "rename", "replace", "unlink", "rmdir"}


def read_archive(path):
    """As a user may, with NumPy alone."""
    with np.load(path) as file:
        arrays = dict(file)
    return json.loads(str(arrays.pop("settings"))), arrays


def killed_at_each_step(save, root, copies):
    """Runs `save`, and gives a copy of `root` for each step. Steps that only add to a hidden file count as one.

    A copy is just what a kill there would leave: no handler has run, buffers are lost, and no lock is held.
    """
    states, folders = [], []

    def watch(frame, event, function):
        if event == "c_return" and function.__name__ in _WRITING:
            state = {path: _seen(path, root) for path in root.rglob("*")}
            if [state] != states[-1:]:
                states.append(state)
                folders.append(shutil.copytree(root, copies / str(len(states))))

    sys.setprofile(watch)
    try:
        save()
    finally:
        sys.setprofile(None)
    return folders


def _seen(path, root):
    is_hidden = any(part.startswith(".") for part in path.relative_to(root).parts)
    return path.is_file() and (path.stat().st_size > 0 if is_hidden else path.read_bytes())


def flips(path, places):
    """Flips one bit of the file at each of these places in turn."""
    sound = path.read_bytes()
    with path.open("r+b", buffering=0) as file:
        for place in places:
            os.pwrite(file.fileno(), bytes([sound[place] ^ 1 << place % 8]), place)
            yield place
            os.pwrite(file.fileno(), bytes([sound[place]]), place)
