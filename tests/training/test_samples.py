import collections
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from aurora_jax.channels import Channel
from aurora_jax.data import open_sources
from aurora_jax.errors import UserError
from aurora_jax.model import Aurora
from aurora_jax.training import periods
from aurora_jax.training.recipe import new_recipe
from aurora_jax.training.samples import Frames, Samples, micro_batches
from aurora_jax.training.settings import Settings
from aurora_jax.training.stages import STAGES
from tests.data.weather import HOURS, expected
from tests.training.small import CONFIG, GRID, START, every, weather

MODEL = Aurora(CONFIG, GRID)


def samples_of(data, rollout=1, leads=None):
    source = open_sources(data)
    return Samples(Frames(source, MODEL), source.times, rollout, leads)


def recipe(name, *datasets, tmp_path, **given):
    files = [str(tmp_path / f"{number}.nc") for number in range(len(datasets))]
    for data, file in zip(datasets, files, strict=True):
        data.to_netcdf(file)
    return new_recipe(STAGES[name], {"data": files, **given}, 1, print)


def test_a_sample_is_the_normalised_weather_at_its_own_times():
    for rollout, leads in (1, {0: 1, 5: 1, 12: 1}), (3, None):
        for sample in samples_of(weather(times=every(1, 40)), rollout, leads).shuffled(0)[:6]:
            ends = sample.start + (int(sample.lead_hours) + 6 * np.arange(rollout)) * HOURS
            for found, channels, times in [
                (sample.state, MODEL.inputs, sample.start + np.array([-6, 0]) * HOURS),
                (sample.targets, MODEL.outputs, ends),
            ]:
                location, scale = np.array([MODEL.statistics[c.key] for c in channels]).T[..., None, None]
                wanted = (expected(channels, times, grid=MODEL.grid) - location) / scale
                np.testing.assert_allclose(found, wanted, atol=1e-4)


@given(st.sets(st.integers(0, 79), min_size=30), st.integers(0, 60), st.integers(1, 3))
def test_no_sample_meets_a_gap_or_the_other_period_and_none_is_lost(present, first, rollout):
    times = START + 3 * HOURS * np.array(sorted(present))
    validate = f"{START + 3 * first * HOURS}/{START + 3 * (first + 19) * HOURS}"
    split = periods.split(times, Settings(train="2024", validate=validate))
    held_out = set(range(first, first + 20))
    for part, allowed in (split.train, present - held_out), (split.validate, present & held_out):
        starts = Samples(Frames(None, MODEL), part, rollout).starts
        whole = [n for n in sorted(allowed) if all(n + 2 * k in allowed for k in range(-1, rollout + 1))]
        assert ((starts - START) // (3 * HOURS)).tolist() == whole


def test_leads_come_as_often_as_asked_and_every_start_once_an_epoch():
    samples = samples_of(weather(times=every(1, 90)), leads={0: 1, 1: 1, 6: 4, 12: 4, 0.5: 9})
    assert samples.leads.tolist() == [0, 1, 6, 12]
    drawn = [(s.start, s.lead_hours) for s in samples.shuffled(3)[: 15 * len(samples.starts)]]
    assert sorted(start for start, _ in drawn[: len(samples.starts)]) == [*samples.starts]
    counts = collections.Counter(lead for start, lead in drawn if start < START + 78 * HOURS)
    np.testing.assert_allclose(
        [counts[n] / counts.total() for n in (0, 1, 6, 12)], [0.1, 0.1, 0.4, 0.4], atol=0.04
    )


def test_a_batch_depends_only_on_seed_and_step_and_a_process_reads_only_its_rows():
    samples = samples_of(weather())

    def batches(seed, rows, first, count, readers=2):
        loaded = micro_batches(samples.shuffled(seed), MODEL, 4, np.array(rows), first, lambda b: b, readers)
        taken = [each.batch for each in itertools.islice(loaded, count)]
        loaded.close()
        return taken

    whole = batches(0, range(4), 0, 12)
    (part,) = batches(0, [2, 3], 11, 1, readers=1)
    np.testing.assert_array_equal(part.state, whole[11].state[2:])
    np.testing.assert_array_equal(part.seeds, whole[11].seeds[2:])
    assert len(np.unique(np.concatenate([batch.seeds for batch in whole]), axis=0)) == 48
    (other,) = batches(1, range(4), 0, 1)
    assert not np.array_equal(other.state, whole[0].state)
    assert not np.isin(other.seeds, whole[0].seeds).any()


def test_a_turned_batch_has_its_weather_and_its_sun_moved_together():
    samples = samples_of(weather())
    plain, turned = (
        micro_batches(samples.shuffled(0, turn, 4)[:32], MODEL, 2, np.arange(2), 0, lambda b: b, 1)
        for turn in (0, 1)
    )
    turns = []
    for (before, _, none), (after, _, turn) in zip(plain, turned, strict=True):
        assert none == 0
        turns.append(turn)
        for part in lambda b: b.state, lambda b: b.targets, lambda b: b.clock.sun.field():
            np.testing.assert_array_equal(part(after), np.roll(part(before), turn, -1))
    assert turns[::2] == turns[1::2]
    assert len(set(turns)) > 4


def test_a_bad_input_is_skipped_and_counted_and_a_missing_target_is_masked():
    data = weather()
    data["2m_temperature"][10] = np.nan
    data["boundary_layer_height"][20, :3] = np.nan
    samples = samples_of(data)
    drawn = list(samples.shuffled(0)[: len(samples.starts)])
    assert all(np.isfinite(sample.state).all() for sample in drawn)
    assert 2 <= sum(len(sample.skipped) for sample in drawn) <= 3
    assert all("2024-01-03T12" in reason for sample in drawn for reason in sample.skipped)
    assert np.isnan(samples.read(every(6, 20)[-1], 6).targets).sum() == 3 * 32
    data["2m_temperature"][:] = np.nan
    with pytest.raises(UserError, match="in a row had a bad field"):
        next(micro_batches(samples_of(data).shuffled(0), MODEL, 1, np.arange(1), 0, None, 1))


def test_holes_that_an_input_has_filled_are_filled_in_its_target_unless_it_is_blank():
    """Otherwise nothing holds sea ice to zero over land, and a rollout is fed what it never saw."""
    model = Aurora(CONFIG.replace(surf_vars=(*CONFIG.surf_vars, "ci")), GRID)
    data = weather(model.outputs)
    data["sea_ice_cover"][:, :, 20:] = data["sea_ice_cover"][5] = data["2m_temperature"][4, 0] = np.nan
    frames, times = Frames(open_sources(data), model), every(6, 6)
    given, scored = (channels.index(Channel("ci")) for channels in (model.inputs, model.outputs))
    np.testing.assert_array_equal(frames.targets(times[3])[scored], frames.inputs(times[3])[given])
    assert np.isnan(frames.targets(times[4])).sum() == 32
    assert np.isnan(frames.targets(times[5])[scored]).all()


@pytest.mark.parametrize(
    ("first", "last", "given", "train", "validate"),
    [
        ("1959", "2025", {}, "1981/2023", "1979/1980"),
        ("1959", "2025", {"train": "2000/2001"}, "2000/2001", "1979/1980"),
        ("2020", "2021", {}, "2020-01-01T00/2020-12-31T18", "2020-11-25T06/2020-12-31T18"),
        ("2020", "2025", {"train": "2020"}, "2020", "2020-11-25T06/2020-12-31T18"),
    ],
)
def test_the_papers_years_apply_to_data_that_has_them(first, last, given, train, validate):
    times = np.arange(np.datetime64(first, "s"), np.datetime64(last, "s"), 6 * HOURS)
    found = periods.with_periods(Settings(**given), STAGES["stage1"], times, 12 * HOURS)
    assert (found.train, found.validate) == (train, validate)


@pytest.mark.parametrize(
    ("name", "first", "last", "train"),
    [
        ("swift_consistency", "2018-12", "2025", "2018-12-01T00/2024-12-31T18"),
        ("stage1b", "2023-12", "2026", "2023-12-01T00/2025-12-31T18"),
        ("stage1", "1980", "1983", "1980-01-01T00/1982-12-31T18"),
        ("stage1b", "2016", "2023", "2018/2023"),
    ],
)
def test_data_that_only_touches_the_papers_years_is_all_used(name, first, last, train):
    times = np.arange(np.datetime64(first, "s"), np.datetime64(last, "s"), 6 * HOURS)
    found = periods.with_periods(Settings(), STAGES[name], times, 12 * HOURS)
    assert found.train == train
    split = periods.split(times, found)
    assert len(split.validate) / len(split.train) == pytest.approx(1 / 9, rel=0.01)


def test_leads_that_the_data_cannot_supply_are_left_out_with_a_line(model_folder, tmp_path):
    made = recipe("stage2", weather(times=every(3, 60)), tmp_path=tmp_path, from_=str(model_folder))
    assert made.training.leads.tolist() == [0, 3, 6, 9, 12]
    assert "cannot supply leads of 1, 2, 4, 5, 7, 8, 10, 11 h" in made.remarks()[0]


def test_analyses_set_the_times_and_a_second_source_fills_in_their_fields(model_folder, tmp_path):
    analyses = weather([channel for channel in CONFIG.outputs if channel.name not in ("tcc", "blh")])
    analyses["2m_temperature"] += 1
    made = recipe(
        "stage1b", analyses, weather(times=every(1, 240)), tmp_path=tmp_path, from_=str(model_folder)
    )
    assert set(np.diff(made.training.starts)) == {6 * HOURS}
    fields = made.description.origin["fields"]
    assert (fields["2t"], fields["tcc"]) == ([str(tmp_path / "0.nc")], [str(tmp_path / "1.nc")])
    sample = made.training.shuffled(0)[0]
    found = MODEL.normalisation(MODEL.inputs).denormalise(sample.state[-1])
    wanted = expected([Channel("2t"), Channel("tcc")], [sample.start], grid=MODEL.grid)[0]
    np.testing.assert_allclose(found[[0, 2]], wanted + np.float32([1, 0])[:, None, None], atol=1e-3)


def test_real_data_must_have_every_input(model_folder, tmp_path):
    with pytest.raises(UserError, match="tcc"):
        recipe("stage2", weather().drop_vars("total_cloud_cover"), tmp_path=tmp_path, from_=str(model_folder))
