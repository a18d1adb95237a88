"""Published names, against a stand-in for Hugging Face on this computer."""

import hashlib
import http.server
import threading

import huggingface_hub.constants
import numpy as np
import pytest

from aurora_jax.checkpoints.converting import convert
from aurora_jax.checkpoints.exporting import state_dict
from aurora_jax.checkpoints.folder import open_model
from aurora_jax.errors import UserError
from aurora_jax.model import VARIANTS
from tests.checkpoints.files import packed, saved, weights

PINNED = "/microsoft/aurora/resolve/a96afd7ee6d65e3bd2d476f3be798a25a56f2296/"


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append((self.command, self.path))
        data = self.server.files.get(self.path, b"")
        self.send_response(200 if data else 404 if "stockeh" in self.path else 403)
        if not data and "stockeh" in self.path:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("X-Repo-Commit", PINNED.split("/")[-2])
        self.send_header("ETag", f'"{hashlib.sha256(data).hexdigest()}"')
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch, converted, static_pickle):
    """Serves the tiny model, packed, as `v1.5-ens`."""
    config = converted.config
    checkpoint = saved(tmp_path, packed(weights(), config.surf_vars, config.static_vars, config.atmos_vars))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.requests = []
        server.files = {
            PINNED + "aurora-0.25-v1.5-ensemble.ckpt": checkpoint.read_bytes(),
            PINNED + "aurora-0.25-v1.5-static.pickle": static_pickle.read_bytes(),
        }
        endpoint = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("AURORA_JAX_CACHE", str(tmp_path / "cache"))
        monkeypatch.setitem(VARIANTS, "v1.5-ens", config)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_name_is_downloaded_at_its_revision_converted_and_cached(hub, tmp_path):
    model = open_model("v1.5-ens")
    np.testing.assert_equal(state_dict(model.load_params()), weights())
    assert model.path.is_relative_to(tmp_path / "cache") and model.static_fields.keys() == {"lsm", "z"}
    assert model.origin["source"] == "microsoft/aurora/aurora-0.25-v1.5-ensemble.ckpt"
    assert model.origin["revision"] in PINNED
    assert sorted(path for command, path in hub.requests if command == "GET") == sorted(hub.files)

    hub.requests.clear()
    assert open_model("V1.5-ens").path == model.path
    assert convert("v1.5-ens", tmp_path / "mine").config == model.config
    assert not hub.requests


def test_a_refused_download_says_what_to_do_and_caches_nothing(hub, tmp_path):
    with pytest.raises(
        UserError, match=r"Could not download aurora-0.25-v1.5.ckpt .*403.* aurora-jax convert"
    ):
        open_model("v1.5")
    assert not list((tmp_path / "cache").glob("models/[!.]*"))
