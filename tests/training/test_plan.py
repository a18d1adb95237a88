import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from aurora_jax import mesh
from aurora_jax.checkpoints.folder import StoredModel
from aurora_jax.training import costs
from aurora_jax.training.plan import plan
from aurora_jax.training.settings import Conduct
from aurora_jax.training.stages import STAGES
from tests.training.small import launch


def test_counts_include_the_trips_of_nested_loops():
    devices = mesh.MeshShape(2, 2).build()

    def inner(x, _):
        whole = jax.lax.all_gather(x, mesh.FSDP, axis=1, tiled=True)  # [8, 32]
        return jax.lax.psum(jnp.tanh(whole @ jnp.ones((32, 16))), mesh.AXES), None

    def outer(x, _):
        return jax.lax.scan(inner, x, length=5)[0], None

    spec = P(mesh.DATA, mesh.FSDP)
    program = jax.jit(mesh.per_device(lambda x: jax.lax.scan(outer, x, length=3)[0], devices, spec, spec))
    x = np.ones((16, 32), np.float32)
    assert costs.product_flops(jax.make_jaxpr(program)(x).jaxpr, 4) == 15 * 2 * 8 * 32 * 16
    sent = costs.sent_by_kind(costs.collectives(program.lower(x).compile().as_text(), 4))
    assert sent == {"all-gather": 15 * 8 * 16 * 4, "all-reduce": 15 * 2 * 3 / 4 * 8 * 16 * 4}


def test_a_gpus_asynchronous_collectives_count_once():
    text = """
%wrapped (p: bf16[8,4]) -> bf16[2,4] {
  ROOT %rs = bf16[2,4]{1,0} reduce-scatter(%p), replica_groups={{0,1,2,3},{4,5,6,7}}, to_apply=%add
}

ENTRY %main (a: bf16[2,4]) -> bf16[2,4] {
  %s = (bf16[2,4]{1,0}, bf16[8,4]{1,0}) all-gather-start(%a), replica_groups=[2,4]<=[8], dimensions={0}
  %d = bf16[8,4]{1,0} all-gather-done(%s)
  %t = ((bf16[8,4]{1,0}), bf16[2,4]{1,0}) async-start(%d), calls=%wrapped
  ROOT %e = bf16[2,4]{1,0} async-done(%t), calls=%wrapped
}
"""
    assert costs.sent_by_kind(costs.collectives(text, 8)) == {"all-gather": 48, "reduce-scatter": 48}


def test_a_plan_reads_no_weights_and_its_bytes_are_those_of_a_real_state(model_folder, monkeypatch):
    monkeypatch.delattr(StoredModel, "load_params")
    devices = mesh.MeshShape(1, 2).build()
    made = plan(STAGES["stage1"], devices, Conduct(micro_batch=1), from_=str(model_folder), batch=6)
    state = made.step.start(
        jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), made.step.shapes.params)
    )
    for name, tree in ("weights", state.params), ("optimiser state", state.optimiser):
        assert made.memory[name] == sum(
            leaf.addressable_shards[0].data.nbytes for leaf in jax.tree.leaves(tree)
        )
        assert f"exactly {made.memory[name]:,} bytes" in str(made)
    assert made.step.micro_batches == 3
    assert max(each.trips for each in made.collectives) >= 3
    assert made.flops > 3 * 6 * sum(leaf.size for leaf in jax.tree.leaves(state.params))


def assert_no_whole_activation_is_gathered(made, shards):
    """A sample's smallest activation is its coarsest context. Maps and weights have no batch axis."""
    model = made.step.objective.model
    levels, rows, columns, width = model.token_shape
    halvings = len(model.config.encoder_depths) - 1
    smallest = levels * (rows >> halvings) * (columns >> halvings) * width
    moved = [each for each in made.collectives if each.kind in ("all-gather", "all-to-all")]
    assert not [
        shape for each in moved for shape in each.shapes if len(shape) > 3 and np.prod(shape) >= smallest
    ]
    halos = [
        np.prod(s) for each in made.collectives if each.kind == "collective-permute" for s in each.shapes
    ]
    assert 0 < max(halos) < levels * rows * columns * width / shards / 2


@pytest.mark.slow
@pytest.mark.parametrize("shards", [2, 4])
def test_the_full_model_splits_its_longitudes_without_gathering_them(shards):
    made = plan(STAGES["stage2"], mesh.MeshShape(1, 1, shards).build(), batch=1)
    assert made.step.objective.model.grid.shape == (720, 1440)
    assert_no_whole_activation_is_gathered(made, shards)
    assert costs.sent_by_kind(made.collectives)["all-gather"] < 2**24


@pytest.mark.slow
def test_the_full_model_is_planned_for_32_devices(monkeypatch, capfd):
    monkeypatch.delenv("JAX_NUM_CPU_DEVICES")
    with launch("stage2", "--mesh", "8x4", "--plan") as process:
        assert process.wait() == 0, process.stderr.read()
    printed = capfd.readouterr().out
    assert "1,260,184,560 parameters" in printed
    assert "an estimate" in printed
