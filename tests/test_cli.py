import signal
import subprocess
import sys
import time

from aurora_jax.cli import reporting_errors


def test_help_imports_no_heavy_library():
    code = "from aurora_jax.cli import main\ntry: main(['--help'])\nfinally: import sys; print(*sys.modules)"
    words = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "forecast" in words
    assert not {"jax", "numpy", "xarray"} & set(words)


def test_a_ctrl_c_that_lands_in_a_finaliser_still_stops_the_command(capsys):
    class Finalised:
        def __del__(self):
            raise KeyboardInterrupt

    def work():
        Finalised()
        for _ in range(500):
            time.sleep(0.01)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores Ctrl-C.
    try:
        assert reporting_errors(work) == 130
    finally:
        signal.signal(signal.SIGINT, before)
    assert capsys.readouterr().err == "Interrupted.\n"
