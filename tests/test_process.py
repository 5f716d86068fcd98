import subprocess
import sys

import pytest


@pytest.mark.parametrize("status", [0, 3])
def test_the_exit_keeps_the_status_the_output_and_the_exit_handlers(status):
    program = (
        "import atexit, sys\n"
        "from tailwise.cli.process import run_and_exit\n"
        "atexit.register(print, 'handler', end='')\n"
        f"run_and_exit(lambda: print('buffered ', end='') or sys.exit({status}))\n"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (status, "buffered handler")
