"""Sends SIGKILL to a process just before its n-th change to the file system."""

import itertools
import os
import pickle
import signal
import subprocess
import sys
import traceback

import cloudpickle


def kill_at_every_step(action):
    """Run `action(step)` for step 0, 1, ..., each in a process killed one change later.

    Returns the number of runs; the last is the one that finished.
    """
    process = subprocess.run(
        [sys.executable, __file__],
        input=cloudpickle.dumps(action),
        capture_output=True,
    )
    assert process.returncode == 0, process.stderr.decode()
    return int(process.stdout)


def _run_until(step, action):
    change_counter = itertools.count()

    def audit_hook(event, arguments):
        is_change = event in ("os.rename", "os.remove", "os.rmdir") or (
            event == "open" and arguments[2] & os.O_CREAT
        )
        if is_change and next(change_counter) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(audit_hook)
    try:
        action(step)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    # One fresh interpreter does the imports once, and forks a child for each step.
    import pandas  # noqa: F401

    action = pickle.load(sys.stdin.buffer)
    for step in itertools.count():
        if (child := os.fork()) == 0:
            _run_until(step, action)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if code != -signal.SIGKILL:
            print(step + 1)
            sys.exit(code)
