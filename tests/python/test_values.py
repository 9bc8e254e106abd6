"""Round trips of every type, compared with psycopg."""

import contextlib
import ipaddress
import json
import uuid
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal
from zoneinfo import ZoneInfo

import psycopg
import psycopg.types.json
import psycopg.types.multirange
import psycopg.types.range
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from psycopg.types.hstore import register_hstore

import rpool
from rpool.adapt import Transformer
from rpool.pq import Format
from rpool.types.hstore import hstore
from rpool.types.json import Json, Jsonb
from rpool.types.multirange import Multirange
from rpool.types.range import Range

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)

text = st.text(st.characters(codec="utf-8", exclude_characters="\0")) | st.sampled_from(
    ["NULL", "null", "", " ", '"', "\\", "\\N", "\\.", "{a,b}", "(,)", "'", "%s", "a\tb\r\n", "=>"]
)
offsets = st.integers(-57599, 57599).map(lambda seconds: timezone(timedelta(seconds=seconds)))
aware_datetimes = st.datetimes(datetime(1, 1, 3), datetime(9999, 12, 29), timezones=offsets)
deltas = st.timedeltas()
documents = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | text,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(text, inner, max_size=3),
    max_leaves=6,
)
addresses = st.ip_addresses()
SCALARS = {
    "bool": st.booleans(),
    "int2": st.integers(-(2**15), 2**15 - 1),
    "int4": st.integers(-(2**31), 2**31 - 1),
    "int8": st.integers(-(2**63), 2**63 - 1),
    "oid": st.integers(0, 2**32 - 1),
    "numeric": st.decimals(allow_nan=False) | st.integers(-(10**40), 10**40),
    "float8": st.floats(allow_nan=False),
    "float4": st.integers(-(2**12), 2**12).map(lambda n: n / 8),
    "text": text,
    "varchar": text,
    "bytea": st.binary(),
    "uuid": st.uuids(),
    "date": st.dates(),
    "time": st.times(),
    "timetz": st.times(timezones=offsets),
    "timestamp": st.datetimes(),
    "timestamptz": aware_datetimes,
    "interval": deltas,
    "inet": addresses | addresses.map(lambda address: ipaddress.ip_interface((address, 24))),
    "cidr": addresses.map(lambda address: ipaddress.ip_network((address, 20), strict=False)),
    "mood": st.sampled_from(["sad", "ok", 'o,"dd']),
    "positive": st.integers(1, 1000),
}
RANGES = {
    "int4": st.integers(-(2**31), 2**31 - 2),
    "int8": st.integers(-(2**63), 2**63 - 2),
    "num": st.decimals(allow_nan=False, allow_infinity=False),
    "date": st.dates(max_value=date(9999, 1, 1)),
    "ts": st.datetimes(),
    "tstz": aware_datetimes,
}


@st.composite
def ranges(draw, bounds):
    if draw(st.integers(0, 9)) == 0:
        return Range(empty=True)
    lower, upper = sorted(draw(st.tuples(bounds, bounds)))
    lower, upper = draw(st.sampled_from([lower, None])), draw(st.sampled_from([upper, None]))
    return Range(lower, upper, draw(st.sampled_from(["[)", "[]", "()", "(]"])))


@pytest.fixture(scope="module")
def rpool_conn(shared_database):
    with rpool.connect(shared_database.dsn(), autocommit=True) as conn:
        yield conn


@pytest.fixture(scope="module")
def psycopg_conn(shared_database):
    with shared_database.connect() as conn:
        register_hstore(psycopg.types.TypeInfo.fetch(conn, "hstore"), conn)
        yield conn


def round_trip_all_paths(conn, type, value):
    """Return `value` after round trips as a parameter, as a literal and through COPY TO."""
    query = f"select %s::{type}"
    # The third run is the first that is cached, and may get its result in binary.
    results = [conn.execute(query, [value]).fetchone()[0] for _ in range(3)]
    results.append(rpool.ClientCursor(conn).execute(f"select (%s)::{type}", [value]).fetchone()[0])
    if conn.adapters.types.get(type):
        with conn.cursor().copy(f"copy (select (%s)::{type}) to stdout", [value]) as copy:
            copy.set_types([type])
            results.append(copy.read_row()[0])
    return results


def normalize_ranges(value):
    """Convert either driver's ranges to comparable tuples."""
    if hasattr(value, "bounds"):
        return value.lower, value.upper, value.bounds
    if isinstance(value, list | Multirange | psycopg.types.multirange.Multirange):
        return [normalize_ranges(item) for item in value]
    return value


def convert_to_psycopg_range(value):
    bounds = value.bounds or "[)"
    return psycopg.types.range.Range(value.lower, value.upper, bounds, value.isempty)


@pytest.mark.parametrize("type", SCALARS)
@seeded
@given(data=st.data())
def test_scalars_round_trip(rpool_conn, psycopg_conn, type, data):
    value = data.draw(SCALARS[type])
    (expected,) = psycopg_conn.execute(f"select %s::{type}", [value]).fetchone()
    for result in round_trip_all_paths(rpool_conn, type, value):
        assert result == value == expected
        assert result.__class__ is expected.__class__


def round_trip_in_binary(conn, type, value):
    """Return `value` after binary round trips as a parameter and through COPY FROM and TO."""
    cursor = conn.cursor(binary=True)
    results = [cursor.execute(f"select %b::{type}", [value]).fetchone()[0]]
    with conn.transaction(force_rollback=True):
        cursor.execute(f"create temp table copied (value {type})")
        with cursor.copy("copy copied from stdin binary") as copy:
            copy.set_types([type])
            copy.write_row([value])
        with cursor.copy("copy copied to stdout binary") as copy:
            copy.set_types([type])
            results += [row[0] for row in copy.rows()]
        # In text format, so that an error in the encoder cannot cancel one in the decoder.
        results += conn.execute("table copied").fetchone()
    return results


@pytest.mark.parametrize("type", [type for type in SCALARS if rpool.adapters.types.get(type)])
@settings(seeded, max_examples=12)
@given(data=st.data())
def test_scalars_and_arrays_round_trip_in_binary(rpool_conn, type, data):
    value = data.draw(SCALARS[type])
    assert round_trip_in_binary(rpool_conn, type, value) == [value] * 3
    items = data.draw(st.sampled_from([[], [value, None], [[value], [None]]]))
    assert round_trip_in_binary(rpool_conn, f"{type}[]", items) == [items] * 3


@pytest.mark.parametrize("kind", RANGES)
@settings(seeded, max_examples=12)
@given(data=st.data())
def test_ranges_and_multiranges_round_trip_in_binary(rpool_conn, kind, data):
    values = data.draw(st.lists(ranges(RANGES[kind]), min_size=1, max_size=3))
    for type, value in [(f"{kind}range", values[0]), (f"{kind}multirange", Multirange(values))]:
        (expected,) = rpool_conn.execute(f"select %s::{type}", [value]).fetchone()
        assert round_trip_in_binary(rpool_conn, type, value) == [expected] * 3


@settings(seeded, max_examples=100)
@given(data=st.data())
def test_malformed_binary_loads_or_raises_without_panic(rpool_conn, data):
    samples = {
        "numeric": "-12345.678",
        "inet": "'::1/64'",
        "timetz": "'03:04+02'",
        "timestamptz": "now()",
        "interval": "'1 mon 2 days'",
        "text[]": "'{{a,NULL},{b,c}}'",
        "record": "row(1, row('a'::text), array[2])",
        "nummultirange": "'{[1,2),(3,)}'",
    }
    type = data.draw(st.sampled_from(list(samples)))
    cursor = rpool_conn.cursor()
    with cursor.copy(f"copy (select {samples[type]}::{type}) to stdout binary") as copy:
        (sample,) = copy.read_row()
    start = data.draw(st.integers(0, len(sample)))
    noise = data.draw(st.binary(max_size=4) | st.sampled_from([b"\x7f" * 8, b"\xff" * 8]))
    malformed = sample[:start] + noise + sample[start + data.draw(st.integers(0, 8)) :]
    loader = Transformer(cursor).get_loader(cursor.adapters.types.get_oid(type), Format.BINARY)
    with contextlib.suppress(rpool.DataError, ValueError, ArithmeticError):
        loader.load(malformed)


@pytest.mark.parametrize("type", SCALARS)
@seeded
@given(data=st.data())
def test_arrays_round_trip(rpool_conn, psycopg_conn, type, data):
    items = data.draw(st.lists(st.none() | SCALARS[type], max_size=4))
    value = data.draw(st.sampled_from([items, [items, items], [[items]]])) if items else items
    for result in round_trip_all_paths(rpool_conn, f"{type}[]", value):
        assert result == value
    if type not in ("mood", "positive"):
        query = f"select {rpool.sql.quote(value)}::{type}[]"
        assert psycopg_conn.execute(query).fetchone() == (value,)


@pytest.mark.parametrize("kind", RANGES)
@seeded
@given(data=st.data())
def test_ranges_and_multiranges_round_trip(rpool_conn, psycopg_conn, kind, data):
    values = data.draw(st.lists(ranges(RANGES[kind]), min_size=1, max_size=3))
    psycopg_ranges = [convert_to_psycopg_range(value) for value in values]
    cases = [
        (f"{kind}range", values[0], psycopg_ranges[0]),
        (
            f"{kind}multirange",
            Multirange(values),
            psycopg.types.multirange.Multirange(psycopg_ranges),
        ),
    ]
    for type, value, psycopg_value in cases:
        (expected,) = psycopg_conn.execute(f"select %t::text::{type}", [psycopg_value]).fetchone()
        for result in round_trip_all_paths(rpool_conn, type, value):
            assert normalize_ranges(result) == normalize_ranges(expected)
    expected_ranges = [
        psycopg_conn.execute(f"select %t::text::{kind}range", [r]).fetchone()[0]
        for r in psycopg_ranges
    ]
    for result in round_trip_all_paths(
        rpool_conn, f"{kind}range[]", [None, *(r for r in values if r.lower)]
    ):
        assert normalize_ranges(result[1:]) == [
            normalize_ranges(s) for s, r in zip(expected_ranges, values, strict=True) if r.lower
        ]


@seeded
@given(documents)
def test_json_round_trips(rpool_conn, psycopg_conn, document):
    for type, wrap in [("json", Json), ("jsonb", Jsonb)]:
        psycopg_value = getattr(psycopg.types.json, wrap.__name__)(document)
        (expected,) = psycopg_conn.execute("select %s", [psycopg_value]).fetchone()
        assert (
            round_trip_all_paths(rpool_conn, type, wrap(document))
            == [document] * 5
            == [expected] * 5
        )
        assert round_trip_all_paths(rpool_conn, type, {"a": document}) == [{"a": document}] * 5
        assert round_trip_all_paths(rpool_conn, f"{type}[]", [wrap(document)]) == [[document]] * 5


@seeded
@given(st.dictionaries(text, st.none() | text, max_size=4))
def test_hstore_round_trips(rpool_conn, psycopg_conn, pairs):
    assert psycopg_conn.execute("select %s", [pairs]).fetchone() == (pairs,)
    assert round_trip_all_paths(rpool_conn, "hstore", hstore(pairs)) == [pairs] * 4
    assert (
        round_trip_all_paths(rpool_conn, "hstore[]", [hstore(pairs), None]) == [[pairs, None]] * 4
    )


@seeded
@given(st.none() | st.integers(-9, 9), st.none() | text)
def test_records_match_psycopg(rpool_conn, psycopg_conn, number, string):
    query = "select row((p).a, (p).b), array[row((p).b, 1)], p from (select %s::pair p) s"
    row = rpool_conn.execute(query, [(number, string)]).fetchone()
    assert row == psycopg_conn.execute(query, [(number, string)]).fetchone()
    assert row[0] == (None if number is None else str(number), string)


@seeded
@given(st.tuples(*(st.none() | values for values in SCALARS.values())))
def test_copy_writes_every_type(rpool_conn, row):
    columns = ", ".join(f"c{index} {type}" for index, type in enumerate(SCALARS))
    with rpool_conn.transaction(force_rollback=True):
        cursor = rpool_conn.execute(f"create table everything ({columns})")
        with cursor.copy("copy everything from stdin") as copy:
            copy.write_row(row)
        assert cursor.execute("table everything").fetchall() == [row]


@pytest.mark.parametrize("style", ["ISO", "SQL", "Postgres", "German"])
@pytest.mark.parametrize("order", ["DMY", "MDY", "YMD"])
@seeded
@given(timestamp=st.datetimes())
@example(timestamp=datetime(2001, 2, 3))
def test_dates_round_trip_in_every_datestyle(rpool_conn, style, order, timestamp):
    with rpool_conn.transaction():
        rpool_conn.execute(f"set local datestyle = '{style}, {order}'")
        assert round_trip_all_paths(rpool_conn, "timestamp", timestamp) == [timestamp] * 5
        assert (
            round_trip_all_paths(rpool_conn, "date[]", [timestamp.date()])
            == [[timestamp.date()]] * 5
        )


@pytest.mark.parametrize("style", ["SQL", "Postgres", "German"])
def test_timestamptz_requires_iso_datestyle(conn, style):
    conn.execute(f"set datestyle = {style}")
    for _ in range(4):
        with pytest.raises(rpool.NotSupportedError, match=f"DateStyle '{style}"):
            conn.execute("select now()").fetchone()


@pytest.mark.parametrize("style", ["postgres", "postgres_verbose", "sql_standard", "iso_8601"])
@settings(seeded, max_examples=60)
@given(
    months=st.just(0) | st.integers(-30, 30),
    days=st.just(0) | st.integers(-400, 400),
    micros=st.just(0) | st.integers(-(10**12), 10**12) | st.integers(-(10**6), 10**6),
    delta=deltas,
)
def test_intervals_round_trip_in_every_intervalstyle(
    rpool_conn, style, months, days, micros, delta
):
    years = int(months / 12)
    expected = timedelta(years * 365 + (months - years * 12) * 30 + days, microseconds=micros)
    query = "select make_interval(months => %s, days => %s) + %s * interval '1 microsecond'"
    with rpool_conn.transaction():
        rpool_conn.execute(f"set local intervalstyle = {style}")
        assert rpool_conn.execute(query, [months, days, micros]).fetchone() == (expected,)
        assert round_trip_all_paths(rpool_conn, "interval", delta) == [delta] * 5


@pytest.mark.parametrize("zone", ["Europe/Rome", "Asia/Kathmandu", "America/St_Johns", "XYZ+3:30"])
@seeded
@given(timestamp=aware_datetimes)
@example(timestamp=datetime(2020, 10, 25, 0, 30, tzinfo=timezone.utc))
@example(timestamp=datetime(2020, 10, 25, 1, 30, tzinfo=timezone.utc))
def test_timestamptz_round_trips_in_session_time_zone(rpool_conn, zone, timestamp):
    with rpool_conn.transaction():
        rpool_conn.execute(f"set local timezone = '{zone}'")
        for result in round_trip_all_paths(rpool_conn, "timestamptz", timestamp):
            assert result - timestamp == timedelta(0)
            assert result.tzinfo == (ZoneInfo(zone) if "/" in zone else timezone.utc)


@seeded
@given(st.binary(), text)
def test_values_round_trip_with_legacy_escape_settings(rpool_conn, data, string):
    with rpool_conn.transaction():
        rpool_conn.execute(
            "set local bytea_output = escape; set local standard_conforming_strings = off"
        )
        assert round_trip_all_paths(rpool_conn, "bytea", data) == [data] * 5
        assert round_trip_all_paths(rpool_conn, "bytea[]", [data]) == [[data]] * 5
        assert round_trip_all_paths(rpool_conn, "text", string) == [string] * 5


def test_truncated_year_is_not_reported_as_another_date_style():
    with pytest.raises(rpool.DataError):
        rpool.adapt.load(rpool.adapters.types.get_oid("timestamp"), b"20-01-02 03:04:xx")


@settings(seeded, max_examples=100)
@given(data=st.data())
def test_malformed_text_loads_or_raises_without_panic(data):
    samples = {
        "int8": "-12",
        "float8": "1.5e3",
        "uuid": str(uuid.UUID(int=5)),
        "bytea": r"\001\\a",
        "timestamptz": "2020-01-02 03:04:05.678+01:30",
        "timestamp": "Wed Dec 17 07:37:16 1997",
        "timetz": "03:04:05-02",
        "interval": "1 year -2 mons +3 days 04:05:06.7",
        "jsonb": '{"a": [1]}',
        "record": '(a,"b""",)',
        "text[]": r'[0:1]={{a,"b\""},{NULL,d}}',
        "int8[]": "{{-1,NULL},{123456789012345678,9223372036854775807}}",
        "nummultirange": '{[1,2),("3",)}',
    }
    for type, sample in samples.items():
        start = data.draw(st.integers(0, len(sample)))
        noise = data.draw(
            st.binary(max_size=3) | st.sampled_from([b"9" * 30, b"{" * 99, b'"', b"\\"])
        )
        malformed = (
            sample[:start].encode()
            + noise
            + sample[start + data.draw(st.integers(0, 9)) :].encode()
        )
        try:
            rpool.adapt.load(rpool.adapters.types.get_oid(type), malformed)
        except (rpool.DataError, json.JSONDecodeError, UnicodeDecodeError, ArithmeticError):
            continue


def test_nan_and_large_numbers_round_trip(rpool_conn):
    for result in round_trip_all_paths(rpool_conn, "float8", float("nan")):
        assert result != result
    for nan in ["NaN", "-NaN", "sNaN"]:
        assert all(
            result.is_nan() for result in round_trip_all_paths(rpool_conn, "numeric", Decimal(nan))
        )
    assert round_trip_all_paths(rpool_conn, "numeric", 10**5000) == [10**5000] * 5
    assert {
        str(result) for result in round_trip_all_paths(rpool_conn, "numeric", Decimal("-1.500"))
    } == {"-1.500"}
