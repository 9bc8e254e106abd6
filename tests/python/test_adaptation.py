"""psycopg's adaptation interface: formats, dumpers, loaders and registered types."""

import enum
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal

import numpy as np
import psycopg.types.json
import psycopg.types.multirange
import psycopg.types.numeric
import psycopg.types.range
import pytest

import rpool
from rpool import sql
from rpool.adapt import AdaptersMap, Dumper, Loader, PyFormat, Transformer
from rpool.pq import Format
from rpool.types import TypeInfo
from rpool.types.array import ListBinaryDumper, ListDumper
from rpool.types.composite import CompositeInfo, register_composite
from rpool.types.datetime import DateDumper, DateLoader
from rpool.types.enum import EnumInfo, register_enum
from rpool.types.hstore import register_hstore
from rpool.types.multirange import Multirange
from rpool.types.numeric import Float4, Int2, Int8
from rpool.types.range import Range, RangeDumper, RangeInfo, register_range
from support.process import run_python
from support.queries import fetch_scalar

both_formats = pytest.mark.parametrize("binary", [False, True])


def fetch_type_name(conn, value):
    return conn.execute("select pg_typeof(%s)::text", [value]).fetchone()[0]


def create_loader(suffix, format=Format.TEXT):
    def load(self, data):
        return data.decode() + suffix

    return type("SuffixLoader", (Loader,), {"format": format, "load": load})


def create_dumper(suffix, format=Format.TEXT):
    def dump(self, obj):
        return (obj + suffix).encode()

    return type("SuffixDumper", (Dumper,), {"format": format, "oid": 25, "dump": dump})


@pytest.mark.parametrize("binary", [True, Format.BINARY])
def test_binary_record_has_typed_fields(conn, binary):
    query, expected = "select row(1, true)", ((1, True),)
    for _ in range(4):
        assert conn.execute(query, binary=binary).fetchone() == expected
        assert conn.execute(query).fetchone() == (("1", "t"),)
    cursor = conn.cursor(binary=binary)
    assert cursor.format is Format.BINARY
    assert cursor.execute(query, prepare=False).fetchone() == expected
    assert cursor.execute(query, binary=False).fetchone() == (("1", "t"),)
    assert list(conn.cursor().stream(query, binary=binary)) == [expected]
    cursor.executemany("select row(%s, true)", [[2], [1]], returning=True)
    assert cursor.set_result(1).fetchone() == expected
    with conn.cursor("named", binary=binary) as named:
        assert named.execute(query).fetchall() == [expected]
    with conn.cursor("named") as named:
        assert named.execute(query, binary=binary).fetchall() == [expected]
    with conn.pipeline():
        cursors = [conn.execute(query, binary=flag) for flag in (False, binary, False)]
    assert [cursor.fetchone() == expected for cursor in cursors] == [False, True, False]


def test_binary_result_of_a_type_without_a_loader_is_bytes(conn):
    row = conn.execute("select 'ok'::mood, 5::positive, 'a=>b'::hstore", binary=True).fetchone()
    assert row == (b"ok", 5, {"a": "b"})


def test_client_cursor_rejects_binary_results(conn):
    with pytest.raises(rpool.NotSupportedError, match="binary results"):
        rpool.ClientCursor(conn).execute("select 1", binary=True)


def test_binary_loader_does_not_apply_to_cached_text_query(conn):
    conn.adapters.register_loader("int4", create_loader("!", Format.BINARY))
    assert [fetch_scalar(conn, "select 65") for _ in range(4)] == [65] * 4
    assert conn.execute("select 65", binary=True).fetchone() == ("\0\0\0A!",)


def test_placeholder_selects_the_dumper(conn):
    conn.adapters.register_dumper(str, create_dumper("-text"))
    conn.adapters.register_dumper(str, create_dumper("-binary", Format.BINARY))
    row = conn.execute("select %s, %t, %b, %s, %b", ["a", "a", "a", ["a"], ["a"]]).fetchone()
    assert row == ("a-binary", "a-text", "a-binary", ["a-text"], ["a-binary"])
    with pytest.raises(rpool.ProgrammingError, match="different formats"):
        conn.execute("select %(a)t, %(a)b", {"a": "a"})


@pytest.mark.parametrize(
    ("value", "type"),
    [
        (np.bool_(True), "boolean"),
        (np.int16(1), "smallint"),
        (np.uint16(1), "integer"),
        (np.int64(1), "bigint"),
        (np.uint64(1), "numeric"),
        (np.float32(1), "real"),
        ([np.int64(1)], "bigint[]"),
        (Int2(1), "smallint"),
        (Int8(1), "bigint"),
        (Float4(1), "real"),
        (Range(Int8(1)), "int8range"),
        (psycopg.types.numeric.Int8(1), "bigint"),
        (psycopg.types.json.Jsonb([1]), "jsonb"),
        (psycopg.types.range.Int8Range(1, 2), "int8range"),
        (psycopg.types.range.Range(Decimal(1)), "numrange"),
        (psycopg.types.multirange.DateMultirange(), "datemultirange"),
        (psycopg.Binary(b"a"), "bytea"),
    ],
    ids=repr,
)
def test_numpy_scalars_and_wrappers_have_their_own_type(conn, value, type):
    assert fetch_type_name(conn, value) == type
    assert conn.execute("select %s::text = %b::text", [value, value]).fetchone() == (True,)


def test_numpy_scalars_keep_their_precision_and_width(conn):
    row = conn.execute("select %s::numeric, 100000 * %s", [np.float32(3.14), np.int64(100_000)])
    assert row.fetchone() == (Decimal("3.14"), 10**10)
    assert sql.quote(np.float32(3.14)) == "3.14"


def test_dumper_quote_writes_the_literal(conn):
    class NowDumper(Dumper):
        def quote(self, obj):
            return b"length('abc')"

    conn.adapters.register_dumper(object, NowDumper)
    assert sql.Literal(object()).as_string(conn) == "length('abc')"
    assert rpool.ClientCursor(conn).execute("select %s", [object()]).fetchone() == (3,)


def test_default_quote_escapes_in_the_client_encoding(conn):
    class EncodingDumper(Dumper):
        def dump(self, obj):
            return obj.encode(self.connection.info.encoding)

    class EncodingLoader(Loader):
        def __init__(self, oid, context):
            super().__init__(oid, context)
            self.encoding = self.connection.info.encoding

        def load(self, data):
            return data.decode(self.encoding)

    # The second byte of this character is a backslash in SJIS.
    value = "表' or '\\"
    conn.execute("set client_encoding to sjis")
    conn.adapters.register_dumper(str, EncodingDumper)
    conn.adapters.register_loader("text", EncodingLoader)
    for cursor in (conn.cursor(), rpool.ClientCursor(conn)):
        query, params = "select %s::text, %s::text[]", [value, [value]]
        assert cursor.execute(query, params).fetchone() == (value, [value])
        assert list(cursor.stream(query, params)) == [(value, [value])]


def test_upgrade_selects_a_dumper_for_each_key(conn):
    class TaggedDumper(Dumper):
        def get_key(self, obj, format):
            return self.cls, obj.start

        def upgrade(self, obj, format):
            dumper = TaggedDumper(self.cls)
            dumper.oid = obj.start
            return dumper

        def dump(self, obj):
            return obj.stop

    conn.adapters.register_dumper(slice, TaggedDumper)
    row = conn.execute("select %s, %s", [slice(16, b"t"), slice(23, b"7")]).fetchone()
    assert row == (True, 7)


def test_builtin_dumpers_and_loaders_can_be_subclassed(conn):
    class InfinityDumper(DateDumper):
        def dump(self, obj):
            return b"infinity" if obj == date.max else super().dump(obj)

    class InfinityLoader(DateLoader):
        def load(self, data):
            return date.max if data == b"infinity" else super().load(data)

    class ZonedRangeDumper(RangeDumper):
        def upgrade(self, obj, format):
            dumper = super().upgrade(obj, format)
            dumper.oid = conn.adapters.types.get_oid("tstzrange")
            return dumper

    conn.adapters.register_dumper(date, InfinityDumper)
    conn.adapters.register_loader("date", InfinityLoader)
    conn.adapters.register_dumper(Range, ZonedRangeDumper)
    dates = [date.max, date.min]
    row = conn.execute("select %s, isfinite(%s)", [dates, date.max]).fetchone()
    assert row == (dates, False)
    assert fetch_type_name(conn, Range(datetime(2020, 1, 1))) == "tstzrange"


@pytest.mark.parametrize("dumper", [ListDumper, ListBinaryDumper])
def test_list_dumper_serves_other_collections(conn, dumper):
    conn.adapters.register_dumper(tuple, dumper)
    assert conn.execute("select %s, %s::int[]", [(1, 2), ()]).fetchone() == ([1, 2], [])


def test_loader_for_oid_zero_reads_types_without_a_loader(conn):
    conn.adapters.register_loader(0, create_loader("!"))
    row = conn.execute("select array['ok'::mood], point(1, 2), 'a'::text, 1").fetchone()
    assert row == (["ok!"], "(1,2)!", "a", 1)


def test_text_loader_applies_inside_a_record(conn):
    conn.adapters.register_loader("text", create_loader("!"))
    assert fetch_scalar(conn, "select row('a'::text)") == ("a!",)


def test_registration_does_not_affect_existing_children(shared_database):
    context = AdaptersMap()
    with rpool.Pool(shared_database.dsn(), context=context) as pool, pool.borrow() as conn:
        context.register_loader("text", create_loader("-pool"))
        earlier = conn.cursor()
        conn.adapters.register_loader("name", create_loader("-connection"))
        query = "select 'a'::text, 'a'::name"
        assert earlier.execute(query).fetchone() == ("a", "a")
        assert earlier.adapters.get_loader(19, Format.TEXT).__name__ == "TextLoader"
        assert conn.execute(query).fetchone() == ("a", "a-connection")
        with pool.borrow() as later:
            assert later.execute(query).fetchone() == ("a-pool", "a")


def test_list_uses_the_delimiter_of_its_element_type(conn):
    class BoxDumper(Dumper):
        oid = conn.adapters.types["box"].oid

        def dump(self, obj):
            return b"(%d,%d),(0,0)" % (obj.real, obj.imag)

    conn.adapters.register_dumper(complex, BoxDumper)
    (boxes,) = conn.execute("select %s", [[None, 1 + 2j, 3 + 4j]]).fetchone()
    assert boxes == [None, "(1,2),(0,0)", "(3,4),(0,0)"]


@pytest.mark.parametrize("placeholder", ["%s", "%b"])
def test_list_of_dicts_is_an_array_after_register_hstore(conn, placeholder):
    register_hstore(TypeInfo.fetch(conn, "hstore"), conn)
    value = [{"a": "b", "NULL": None, "=>": "NULL"}, {}]
    assert conn.execute(f"select {placeholder}", [value]).fetchone() == (value,)


@both_formats
def test_registered_enum_round_trips(conn, binary):
    mood = enum.Enum("Mood", "sad ok ODD")
    register_enum(EnumInfo.fetch(conn, "mood"), conn, mood, mapping={mood.ODD: 'o,"dd'})
    cursor = conn.execute("select %s, %b, %s::text", [mood.ok, list(mood), mood.ODD], binary=binary)
    assert cursor.fetchone() == (mood.ok, list(mood), 'o,"dd')
    assert [column.type_display for column in cursor.description] == ["mood", "mood[]", "text"]


@both_formats
def test_registered_composite_round_trips(conn, binary):
    info = CompositeInfo.fetch(conn, "pair")
    register_composite(info, conn)
    pair = info.python_type(a=1, b='x,"y')
    row = conn.execute("select %s, %b, %b", [pair, pair, [pair]], binary=binary).fetchone()
    assert row == (pair, pair, [pair])
    assert row[0].b == pair.b

    @dataclass(kw_only=True)
    class Pair:
        a: int
        b: str | None

    register_composite(
        info,
        conn,
        Pair,
        make_object=lambda values, info: Pair(**dict(zip(info.field_names, values, strict=True))),
        make_sequence=lambda obj, info: [getattr(obj, name) for name in info.field_names],
    )
    value = Pair(a=1, b=None)
    assert conn.execute("select %s, %b", [value] * 2, binary=binary).fetchone() == (value,) * 2


def test_registered_range_types_its_values(conn):
    register_range(RangeInfo.fetch(conn, "floatrange"), conn)
    assert fetch_type_name(conn, [Range(0.5, 1.5)]) == "floatrange[]"
    assert sql.quote(Range(0.5, 1.5), conn) == "'[0.5,1.5)'::floatrange"


@pytest.mark.parametrize("placeholder", ["%s", "%b"])
def test_range_without_bounds_takes_the_type_of_its_list(conn, placeholder):
    ranges = [Range(empty=True), Range(date(2020, 1, 1)), Range()]
    multiranges = [Multirange(), Multirange(ranges[1:2])]
    row = conn.execute(f"select {placeholder}, {placeholder}", [ranges, multiranges]).fetchone()
    assert row == (ranges, multiranges)


async def test_type_info_is_fetched_under_asyncio(async_pool):
    async with async_pool.borrow() as conn:
        assert (await EnumInfo.fetch(conn, "mood")).labels == ["sad", "ok", 'o,"dd']
        assert await RangeInfo.fetch(conn, "mood") is None
        assert conn.info.transaction_status == rpool.pq.TransactionStatus.IDLE


@pytest.mark.parametrize("format", list(Format))
def test_transformer_converts_like_a_statement(format):
    values = (1, "a", Decimal("1.50"), [date(2020, 1, 2)], Range(Decimal(1), None), None)
    transformer = Transformer()
    dumped = transformer.dump_sequence(values, [PyFormat.from_pq(format)] * len(values))
    transformer.set_loader_types(transformer.types, format)
    assert transformer.load_sequence(dumped) == values
    assert transformer.as_literal(values[3]) == b"'{2020-01-02}'::date[]"


def test_description_can_be_pickled(conn):
    description = conn.execute("select 1::numeric(5, 2) as price").description
    (column,) = pickle.loads(pickle.dumps(description))
    assert (column, column.type_display) == (description[0], "numeric(5,2)")
    assert isinstance(column, Sequence)
    assert (column.index(5), column.count(None)) == (4, 3)


def test_types_submodules_load_at_first_access_without_psycopg(write_script):
    source = """
        import sys, rpool
        print("rpool.types.json" in sys.modules, rpool.types.json.Jsonb(1))
        print(rpool.sql.quote(rpool.types.numeric.Int2(1)), "psycopg" in sys.modules)
    """
    assert run_python(write_script(source)).stdout.split() == ["False", "Jsonb(1)", "1", "False"]
