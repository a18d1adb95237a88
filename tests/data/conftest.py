import pytest

from aurora_jax.data import fetching
from tests.data.stand_ins import Server


@pytest.fixture
def pauses(monkeypatch):
    """The pauses between attempts, recorded and not waited for."""
    taken = []
    monkeypatch.setattr(fetching, "sleep", taken.append)
    return taken


@pytest.fixture
def server(monkeypatch, tmp_path, pauses):
    monkeypatch.setenv("AURORA_JAX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with Server() as running:
        yield running
        running.shutdown()
