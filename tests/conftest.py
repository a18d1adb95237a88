import gc
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

os.environ["AURORA_JAX_CACHE"] = tempfile.mkdtemp(prefix="aurora-jax-tests-")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
gc.set_threshold(100_000)  # At the default, collecting among JAX's traces takes a twentieth of the time.

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=30)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """The maintainers' folder of real weather files, beside the checkout. Tests that need it skip without."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs the maintainers' real weather files")
    return folder


@pytest.fixture(scope="module")
def quick_compiles():
    """No optimising of machine code, here or in child processes: for small models it is most of the time.

    Each `test_parity.py`, and the test of the installed commands, compile as users do.
    """
    import jax  # It reads the environment above.

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
        jax.config.update("jax_disable_most_optimizations", True)
        jax.clear_caches()  # Those in memory ignore the setting, and the two kinds differ in the last bit.
        yield
        jax.config.update("jax_disable_most_optimizations", False)
        jax.clear_caches()
