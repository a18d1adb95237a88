import pytest
from hypothesis import given
from hypothesis import strategies as st

from aurora_jax import variables
from aurora_jax.channels import Channel, published_statistics
from aurora_jax.errors import UserError
from aurora_jax.model.variants import V1_5


def test_the_table_has_all_of_aurora_and_its_ranges_hold_the_published_means():
    for channel in (*V1_5.outputs, *map(Channel, V1_5.static_vars)):
        assert variables.find(channel.name).name == channel.name
        assert variables.find(variables.lookup(channel).long_name) == variables.lookup(channel)
    for channel in V1_5.outputs:
        (low, high), (mean, scale) = variables.plausible_range(channel), published_statistics()[channel.key]
        assert channel.name in V1_5.log_scaled_vars or low < mean - 2 * scale < mean + 2 * scale < high, (
            channel
        )


def test_no_name_means_two_variables():
    names = [n for v in variables._TABLE for n in {v.name, v.long_name, *v.aliases.split()}]
    assert len(names) == len(set(names))


@pytest.mark.parametrize(
    ("typed", "channel"),
    [
        ("T2M", ("2t", None)),
        ("2m temperature", ("2t", None)),
        ("z500", ("z", 500)),
        ("geopotential_500", ("z", 500)),
        ("t850hPa", ("t", 850)),
        ("u100", ("100u", None)),
        ("u_100", ("u", 100)),
        ("tp", ("scaled_tp_1h", None)),
        ("total_precipitation_6hr", ("tp_6h", None)),
        ("slt_3", ("slt_3", None)),
        ("no2_500", ("no2", 500)),
        ("NO2 at 50 hPa", ("no2", 50)),
        ("no250", ("no", 250)),
        ("so2850", ("so2", 850)),
        ("particulate_matter_2.5um", ("pm2p5", None)),
        ("p140121", ("swh1", None)),
        ("toa_incident_solar_radiation", ("tisr", None)),
        ("toa_incident_solar_radiation_6hr", ("tisr_6h", None)),
        ("PM25", ("PM25", None)),
    ],
)
def test_names(typed, channel):
    assert variables.parse_channel(typed) == channel


@given(st.sampled_from([*V1_5.outputs, Channel("t", 0.5), Channel("ozone", 70)]))
def test_a_channels_key_and_its_printed_form_select_it(channel):
    available = [*V1_5.outputs, Channel("t", 0.5), Channel("ozone", 70)]
    assert variables.select_channels([channel.key, str(channel)], available) == [channel]


def test_selecting():
    assert len(variables.select_channels("msl, Z,t850,z500", V1_5.outputs)) == 15
    assert variables.select_channels("u100", [Channel("u", 100)]) == [Channel("u", 100)]
    with pytest.raises(UserError, match="100u or u_100"):
        variables.select_channels("u100", V1_5.outputs)
    with pytest.raises(UserError, match=r"no variable z501, rain\. Choose from: 2t"):
        variables.select_channels("2t,z501,rain", V1_5.outputs)


def test_accumulations_say_their_window():
    assert variables.lookup("scaled_tp_1h").attributes["accumulation_window"] == "1h"
    daily = variables.accumulation("scaled_tp_1h", 24)
    assert (daily.long_name, daily.attributes["accumulation_window"]) == ("total_precipitation_24hr", "24h")
    assert variables.lookup(daily.name) == daily
