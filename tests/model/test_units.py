import dataclasses
import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

import farside
from farside.model.units import format_duration, format_size, parse_duration, parse_size

UNITS = {"k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}


@pytest.mark.parametrize("size", ["24GB", "24GiB", "24G", "24Gi", "24g", " 24 gb ", 24, "24", 24.0])
def test_every_spelling_of_a_size_is_binary(size):
    assert farside.Resources(memory=size).memory == 24576 * 2**20


@given(
    number=st.integers(1024, 8000),
    unit=st.sampled_from(sorted(UNITS)),
    ending=st.sampled_from(["", "b", "i", "ib"]),
    case=st.sampled_from([str.lower, str.upper, str.title]),
    space=st.sampled_from(["", " "]),
)
def test_sizes_in_any_spelling(number, unit, ending, case, space):
    assert parse_size(f"{number}{space}{case(unit + ending)}") == number * UNITS[unit]


@given(st.integers(2**20, 2**50))
def test_sizes_round_trip(size):
    assert parse_size(size) == parse_size(str(size)) == size
    assert parse_size(format_size(size)) == pytest.approx(size, rel=0.006)


@given(st.integers(1, 99_999))
def test_a_fractional_size_is_never_rounded_down(hundredths):
    size = parse_size(f"{hundredths / 100}G")
    excess_in_hundredths_of_a_byte = size * 100 - hundredths * 2**30
    assert 0 <= excess_in_hundredths_of_a_byte < 100


@given(st.integers(256, 2**20 - 1))
def test_a_middling_bare_size_is_ambiguous(number):
    with pytest.raises(farside.SpecError, match=f"ambiguous; write {number}MiB or {number}GiB"):
        farside.Resources(memory=number)


@given(st.integers(0, 400), st.integers(0, 23), st.integers(0, 59), st.integers(1, 59))
def test_durations_in_any_spelling(days, hours, minutes, seconds):
    span = datetime.timedelta(days=days, hours=hours, minutes=minutes, seconds=seconds)
    spellings = [
        span,
        span.total_seconds(),
        f"{days}d{hours}h{minutes}m{seconds}s",
        f"{days} days {hours} Hours {minutes} min {seconds} sec",
        f"{days}-{hours:02}:{minutes:02}:{seconds:02}",
        f"{24 * days + hours}:{minutes:02}:{seconds:02}",
    ]
    assert set(map(parse_duration, spellings)) == {span.total_seconds()}


@given(st.floats(0.05, 1e8))
def test_a_printed_duration_can_be_typed_back(seconds):
    assert parse_duration(format_duration(seconds)) == pytest.approx(seconds, rel=0.05)


@given(st.sampled_from(["cpus", "memory", "gpus", "timeout", "retries"]), st.data())
@pytest.mark.slow
def test_any_value_is_read_or_refused_by_name(option, data):
    text = st.text("0123456789.:-eE+ kmgtbihdsal٣", max_size=12)
    value = data.draw(
        st.one_of(text, st.text(max_size=5), st.floats(), st.integers(), st.booleans())
    )
    try:
        task = farside.task(print, **{option: value})
    except farside.SpecError as error:
        assert str(error).startswith(f"{option}: ")
    else:
        assert task.options(**task._options)._options == task._options


@pytest.mark.parametrize(
    ("given", "cpus", "limit"),
    [
        (3, 3, 3),
        (0.5, 0.5, 0.5),
        ("500m", 0.5, 0.5),
        ("1..4", 1, 4),
        ("1..", 1, None),
        (".1", 0.1, 0.1),
    ],
)
def test_cpus_are_a_request_and_a_limit(given, cpus, limit):
    resources = farside.Resources(cpus=given)
    assert (resources.cpus, resources.cpu_limit) == (cpus, limit)


def test_resources_are_frozen_values():
    need = farside.Resources(gpus="H100:2", memory="16GiB")
    roomier = dataclasses.replace(need, memory=need.memory * 2)
    assert roomier == farside.Resources(None, 32, "H100:2")
    with pytest.raises(dataclasses.FrozenInstanceError):
        need.memory = 1
