import io
import json
import os
import pickle
import random
import subprocess
import sys
import zipfile

import numpy as np
import pandas as pd
import pytest

from aurora_jax.checkpoints import pickles
from aurora_jax.checkpoints.pickles import as_dictionary, read_pickle
from aurora_jax.checkpoints.state_dicts import find_state_dict
from aurora_jax.checkpoints.torch_files import open_torch_file
from aurora_jax.errors import UserError
from tests.checkpoints.files import DATA, LIGHTNING, index_of, mutated, weights, with_index

FORMATS = ["views.pt", "views_protocol_4.pt", "views_before_1.6.pt", "views.safetensors"]


def read_all(path):
    file = open_torch_file(path)
    values = as_dictionary(file.contents) or {}
    return {name: file.tensor(name, value).read() for name, value in values.items()}


def refusal(tmp_path, data, reader=read_all):
    path = tmp_path / "bad.ckpt"
    path.write_bytes(data)
    with pytest.raises(UserError) as caught:
        reader(path)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("name", FORMATS)
def test_views_of_a_shared_storage_have_their_values(name):
    base = np.arange(24.0).reshape(4, 6)
    expected = {
        "whole": (base, "float32"),
        "transposed": (base.T, "float32"),
        "corner": (base[1:, 2::3], "float32"),
        "scalar": (base[2, 3], "float32"),
        "empty": (base[:0], "float32"),
        "half": (base[1:] / 4, "float16"),
        "bfloat": (base.T / 4, "bfloat16"),
        "double": (base, "float64"),
        "parameter": (base[3], "float32"),
    }
    found = read_all(DATA / name)
    assert found.keys() == expected.keys()
    for key, (values, dtype) in expected.items():
        assert found[key].dtype.name == dtype
        np.testing.assert_array_equal(found[key].astype(float), values, strict=True)


def test_a_lightning_checkpoint_gives_its_weights_and_imports_nothing():
    before = set(sys.modules)
    found = {name: tensor.read() for name, tensor in find_state_dict(open_torch_file(LIGHTNING)).items()}
    assert b"omegaconf" in index_of(LIGHTNING)
    assert not {name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names
    np.testing.assert_equal(found, weights())


class Payload:
    def __init__(self, function, *arguments):
        self.recipe = function, arguments

    def __reduce__(self):
        return self.recipe


@pytest.mark.parametrize("protocol", [0, 2, 5])
@pytest.mark.parametrize("kind", ["system", "exec", "Popen", "open", "method", "library"])
def test_code_is_refused_and_not_run(tmp_path, kind, protocol):
    marker = tmp_path / "ran"
    payload = {
        "system": Payload(os.system, f"touch {marker}"),
        "exec": Payload(exec, f"open({str(marker)!r}, 'w')"),
        "Popen": Payload(subprocess.Popen, ["touch", str(marker)]),
        "open": Payload(open, str(marker), "w"),
        "method": Payload(marker.touch),
        "library": Payload(np.savetxt, str(marker), [1]),
    }[kind]
    index = pickle.dumps({"hyper_parameters": payload}, protocol)
    assert "carries code" in refusal(tmp_path, with_index(DATA / "views.pt", index))
    assert ("carries code" if protocol else "not a PyTorch") in refusal(tmp_path, index)
    assert not marker.exists()


@pytest.mark.parametrize("protocol", [2, 5])
def test_what_trainers_save_beside_the_weights_is_no_code(protocol):
    history = pd.DataFrame({"loss": [1.0]}, pd.date_range("2020", periods=1))
    extras = [range(3), np.random.default_rng(0), history, np.ma.array([1.0])]
    assert len(read_pickle(io.BytesIO(pickle.dumps(extras, protocol)))) == 4


@pytest.mark.parametrize("name", FORMATS)
def test_every_truncation_is_refused(tmp_path, name):
    data = (DATA / name).read_bytes()
    for length in [*range(0, len(data), 23), len(data) - 1]:
        message = refusal(tmp_path, data[:length])
        assert "cut short" in message or length < 32


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "not a PyTorch checkpoint"),
        (b"<!doctype html><title>403</title>", "not a PyTorch checkpoint"),
        (b"\x89HDF\r\n\x1a\n" + bytes(100), "not a PyTorch checkpoint"),
        (pickle.dumps({"a": 1}), "not a PyTorch checkpoint"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_foreign_files_are_refused(tmp_path, data, cause):
    assert cause in refusal(tmp_path, data)


def test_other_archives_and_other_models_are_refused(tmp_path):
    np.savez(tmp_path / "arrays.npz", a=[1])
    assert "not a PyTorch checkpoint" in refusal(tmp_path, (tmp_path / "arrays.npz").read_bytes())
    with zipfile.ZipFile(tmp_path / "packed.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a/data.pkl", bytes(10**6))
    assert "compression" in refusal(tmp_path, (tmp_path / "packed.zip").read_bytes())
    with pytest.raises(UserError, match="no Aurora weights"):
        find_state_dict(open_torch_file(DATA / "views.pt"))


@pytest.mark.parametrize("view", ["whole", "corner"])
def test_a_flipped_bit_in_a_weight_is_noticed(tmp_path, view):
    def read(path):
        file = open_torch_file(path)
        file.tensor(view, file.contents[view]).read()

    data = bytearray((DATA / "views.pt").read_bytes())
    data[data.index(np.arange(24, dtype="<f4").tobytes()) + 32] ^= 1
    assert "checksum" in refusal(tmp_path, data, read)


@pytest.mark.parametrize(
    ("offset", "shape", "strides"),
    [
        (0, (10**6, 10**6), (10**6, 1)),
        (0, (10**6, 10**6), (0, 0)),
        (0, (10**5000,), (1,)),
        (1, (4, 6), (6, 1)),
        (-1, (4, 6), (6, 1)),
        (0, (4, 6), (-6, 1)),
        (0, (4, 6), (1,)),
        (0, (4.0, 6), (6, 1)),
        (0, (0, 2**39, 2**39), (1, 1, 1)),
        (0, (1,) * 100, (1,) * 100),
    ],
    ids=range(10),
)
def test_absurd_sizes_are_refused(tmp_path, offset, shape, strides):
    def pickled(value):  # Without its protocol, its memo or its stop.
        if isinstance(value, tuple):
            return b"(" + b"".join(map(pickled, value)) + b"t"
        return pickle.dumps(value, 2)[2:-1]

    def checkpoint(*layout):
        storage = b"(Vstorage\nctorch\nFloatStorage\nV0\nVcpu\nK\x18tQ"
        tensor = b"ctorch._utils\n_rebuild_tensor_v2\n(" + storage + b"".join(map(pickled, layout)) + b"tR"
        return with_index(DATA / "views.pt", b"}Vw\n" + tensor + b"s.")

    (tmp_path / "sound.ckpt").write_bytes(checkpoint(0, (4, 6), (6, 1)))
    assert read_all(tmp_path / "sound.ckpt")["w"][3, 5] == 23
    assert "w claims a size" in refusal(tmp_path, checkpoint(offset, shape, strides))


def test_absurd_safetensors_are_refused(tmp_path):
    for last in (4, 4 * 10**11):
        index = json.dumps({"w": {"dtype": "F32", "shape": [10**11], "data_offsets": [0, last]}}).encode()
        assert "bytes of w" in refusal(tmp_path, len(index).to_bytes(8, "little") + index + bytes(4))
    assert "cut short" in refusal(tmp_path, (2**60).to_bytes(8, "little") + b"{}")
    deep = b'{"a":' + b"[" * 100_000
    assert "damaged" in refusal(tmp_path, len(deep).to_bytes(8, "little") + deep)


@pytest.mark.parametrize(
    ("index", "cause"),
    [
        (b"\x8e" + (2**62).to_bytes(8, "little") + b".", "does not parse"),
        (b"Nr\xff\xff\xff\x7f.", "does not parse"),
        (b"})" + b"\x85" * 50_000 + b"Ns.", "no Aurora weights"),
        (b"})" + b"q\x00h\x00\x86" * 200 + b"Ns.", "no Aurora weights"),
        (b"}q\x00Vself\nh\x00s.", "no Aurora weights"),
        (b"N" * 70_000 + b".", "more than 60,000"),
    ],
    ids=["long bytes", "far memo", "deep key", "exponential key", "cycle", "endless"],
)
def test_pickles_that_crash_or_hang_python_are_refused(tmp_path, monkeypatch, index, cause):
    monkeypatch.setattr(pickles, "MAX_INSTRUCTIONS", 60_000)
    data = with_index(DATA / "views.pt", index)
    assert cause in refusal(tmp_path, data, lambda path: find_state_dict(open_torch_file(path)))


@pytest.mark.parametrize("rounds", [400, pytest.param(20_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("target", [*FORMATS, "index of views.pt", "index of views_protocol_4.pt"])
def test_fuzzed_files_are_read_or_refused(tmp_path, target, rounds):
    source, path, rng = DATA / target.removeprefix("index of "), tmp_path / "fuzzed", random.Random(target)
    messages = set()
    for _ in range(rounds):
        if target.startswith("index"):
            path.write_bytes(with_index(source, mutated(index_of(source), rng)))
        else:
            path.write_bytes(mutated(source.read_bytes(), rng))
        try:
            arrays = read_all(path)
        except UserError as error:
            messages.add(str(error))
        else:
            assert all(array.copy().nbytes <= path.stat().st_size for array in arrays.values())
    assert len(messages) > 3
    assert all(message.isprintable() for message in messages)
