import re
import signal
import subprocess
import sys
import time

import jax.numpy as jnp
import numpy as np
import pytest

from aurora_jax.accidents import reporting_errors
from aurora_jax.checkpoints.folder import abandoned_work_silenced
from aurora_jax.errors import UserError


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


@pytest.mark.parametrize("library", [np, jnp])
def test_too_little_memory_gets_a_message_with_the_commands_advice(library, capsys):
    assert reporting_errors(lambda: library.ones(2**50, "uint8").sum().item(), "Use fewer members.") == 1
    assert re.fullmatch(
        r"error: There is too little memory \(.+\)\. Use fewer members\.\n", capsys.readouterr().err
    )


def test_a_fault_of_the_program_keeps_its_traceback():
    with pytest.raises(ZeroDivisionError):
        reporting_errors(lambda: 1 // 0)


def test_a_ctrl_c_during_an_import_is_still_one(capsys):
    def work():
        raise ImportError("initialising an extension") from KeyboardInterrupt()

    assert reporting_errors(work) == 130 and capsys.readouterr().err == "Interrupted.\n"


def test_a_cache_that_cannot_be_written_costs_one_line(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("AURORA_JAX_CACHE", str(tmp_path / "file"))
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR", raising=False)
    code = "from aurora_jax import runtime; runtime.use_compile_cache(); print(runtime.jit(abs)(-3))"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout == "3\n" and re.fullmatch("Cannot write to .* Set AURORA_JAX_CACHE.\n", done.stderr)


def test_writes_that_a_failure_abandoned_stay_silent_after_its_message(monkeypatch):
    reported = []
    monkeypatch.setattr(sys, "unraisablehook", reported.append)

    class Abandoned:
        def __del__(self):
            raise RuntimeError("Event loop is closed")

    def work():
        with abandoned_work_silenced():
            raise UserError("The disk filled up.")

    assert reporting_errors(work) == 1
    Abandoned()
    assert not reported
