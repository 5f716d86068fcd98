"""Shortens the start and the exit of a process that imports torch's thousands of modules."""

import atexit
import gc
import os
import sys
from collections.abc import Callable

# At Python's default of 2,000 allocations, collections take a tenth of the import time.
_GC_THRESHOLD = 50_000


def run_and_exit(command: Callable[[], object]) -> None:
    """Call ``command``. On success, exit without destroying every object, which takes a second.

    Exit handlers still run. After an error, the interpreter exits as usual.
    """
    gc.set_threshold(_GC_THRESHOLD)
    try:
        command()
    except SystemExit as request:
        if request.code:
            raise
    atexit._run_exitfuncs()
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    except OSError:  # the usual exit reports it
        return
    os._exit(0)
