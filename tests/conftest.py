import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

os.environ["AURORA_JAX_CACHE"] = tempfile.mkdtemp(prefix="aurora-jax-tests-")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=30)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """The maintainers' folder of real weather files, beside the checkout. Tests that need it skip without."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs the maintainers' real weather files")
    return folder
