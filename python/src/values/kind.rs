//! The Python classes that rpool serializes without a user's dumper.

use rpool_core::types::oid::{self, UNTYPED};

/// A group of Python classes that are serialized in the same way. A payload is the type that the
/// class declares, or `UNTYPED` if the type depends on the value.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ValueKind {
    Null,
    Bool,
    Int(u32),
    Float(u32),
    Str,
    Bytes,
    /// PEP 249's `Binary`, which holds its data in `obj`.
    BytesWrapper,
    Decimal,
    Uuid,
    Date,
    Time,
    DateTime,
    Delta,
    Inet,
    Cidr,
    Enum,
    List,
    Tuple,
    Dict,
    Json(u32),
    Range(u32),
    Multirange(u32),
    Typed,
    /// Serialized by a user's dumper class.
    Custom,
}

impl ValueKind {
    /// Matches by dotted name, so that the classes' modules need not be imported.
    pub fn from_class_name(name: &str) -> Option<Self> {
        if let Some(name) = name
            .strip_prefix("rpool.")
            .or(name.strip_prefix("psycopg."))
        {
            return Self::from_wrapper_name(name);
        }
        Some(match name {
            "builtins.NoneType" => Self::Null,
            "builtins.bool" | "numpy.bool" | "numpy.bool_" => Self::Bool,
            "builtins.int" | "numpy.integer" => Self::Int(UNTYPED),
            "numpy.int8" | "numpy.uint8" | "numpy.int16" => Self::Int(oid::INT2),
            "numpy.uint16" | "numpy.int32" => Self::Int(oid::INT4),
            "numpy.uint32" | "numpy.int64" | "numpy.longlong" => Self::Int(oid::INT8),
            "numpy.uint64" | "numpy.ulonglong" => Self::Int(oid::NUMERIC),
            "builtins.float" | "numpy.floating" => Self::Float(oid::FLOAT8),
            "numpy.float16" | "numpy.float32" => Self::Float(oid::FLOAT4),
            "builtins.str" => Self::Str,
            "builtins.bytes" | "builtins.bytearray" | "builtins.memoryview" => Self::Bytes,
            "builtins.list" => Self::List,
            "builtins.tuple" => Self::Tuple,
            "builtins.dict" => Self::Dict,
            "decimal.Decimal" => Self::Decimal,
            "uuid.UUID" => Self::Uuid,
            "datetime.date" => Self::Date,
            "datetime.time" => Self::Time,
            "datetime.datetime" => Self::DateTime,
            "datetime.timedelta" => Self::Delta,
            "ipaddress.IPv4Address" | "ipaddress.IPv6Address" => Self::Inet,
            "ipaddress.IPv4Network" | "ipaddress.IPv6Network" => Self::Cidr,
            "enum.Enum" => Self::Enum,
            _ => return None,
        })
    }

    /// `name` is relative to `rpool` or `psycopg`, whose wrappers have the same attributes.
    fn from_wrapper_name(name: &str) -> Option<Self> {
        if let Some(class) = name.strip_prefix("types.range.") {
            let subtype = find_range_subtype(class.strip_suffix("Range")?)?;
            return Some(Self::Range(
                oid::find_range_type(subtype).map_or(UNTYPED, |range| range.oid),
            ));
        }
        if let Some(class) = name.strip_prefix("types.multirange.") {
            let subtype = find_range_subtype(class.strip_suffix("Multirange")?)?;
            return Some(Self::Multirange(
                oid::find_multirange_type(subtype).map_or(UNTYPED, |range| range.oid),
            ));
        }
        Some(match name {
            "types.numeric.Int2" => Self::Int(oid::INT2),
            "types.numeric.Int4" => Self::Int(oid::INT4),
            "types.numeric.Int8" => Self::Int(oid::INT8),
            "types.numeric.IntNumeric" => Self::Int(oid::NUMERIC),
            "types.numeric.Oid" => Self::Int(oid::OID),
            "types.numeric.Float4" => Self::Float(oid::FLOAT4),
            "types.numeric.Float8" => Self::Float(oid::FLOAT8),
            "types.json.Json" => Self::Json(oid::JSON),
            "types.json.Jsonb" => Self::Json(oid::JSONB),
            "dbapi20.Binary" | "_dbapi.Binary" => Self::BytesWrapper,
            "_rpool.Typed" => Self::Typed,
            _ => return None,
        })
    }
}

fn find_range_subtype(class_prefix: &str) -> Option<u32> {
    Some(match class_prefix {
        "" => UNTYPED,
        "Int4" => oid::INT4,
        "Int8" => oid::INT8,
        "Numeric" => oid::NUMERIC,
        "Date" => oid::DATE,
        "Timestamp" => oid::TIMESTAMP,
        "Timestamptz" => oid::TIMESTAMPTZ,
        _ => return None,
    })
}
