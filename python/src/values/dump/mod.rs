//! Serializes Python values as parameters, and has what every format shares.

mod literal;
mod text;

use std::fmt::Display;
use std::io::Write;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{
    PyBytes, PyDate, PyDateAccess, PyDateTime, PyDelta, PyDeltaAccess, PyList, PyMapping, PyString,
    PyTime, PyTimeAccess, PyTzInfo, PyTzInfoAccess,
};
use rpool_core::Params;
use rpool_core::encoding::Encoding;
use rpool_core::quote::{QuoteError, Quoting};
use rpool_core::types::oid::{self, Scalar, TypeKind, UNTYPED};
use rpool_core::types::temporal::{self, Date, Time};
use rpool_core::types::{TypeCatalog, nested, scalar};

use super::conversions::{Conversions, Typed, to_bytes};
use super::dump_binary::Target;
use super::kind::ValueKind;
use super::settings::Settings;
use super::{Context, Format};
use crate::errors::{self, DataError, ProgrammingError};

/// Each level doubles the escapes of those inside it, and a list can contain itself.
const MAX_DEPTH: usize = 12;

pub struct Dumper<'a, 'py> {
    pub py: Python<'py>,
    pub context: &'a Context,
    pub conversions: &'a Conversions,
    pub settings: &'a Settings,
}

pub(super) type Value<'py> = Bound<'py, PyAny>;

/// An instance of a user's dumper class.
pub(super) struct CustomDumper<'py>(pub Value<'py>);

impl<'py> CustomDumper<'py> {
    pub fn get_oid(&self) -> PyResult<u32> {
        self.0.getattr(intern!(self.0.py(), "oid"))?.extract()
    }

    pub fn is_binary(&self) -> PyResult<bool> {
        self.0.getattr(intern!(self.0.py(), "format"))?.is_truthy()
    }

    /// The value in the dumper's format, and in the client encoding. `None` is NULL.
    pub fn dump(&self, value: &Value<'py>) -> PyResult<Option<Bound<'py, PyBytes>>> {
        let data = self
            .0
            .call_method1(intern!(self.0.py(), "dump"), (value,))?;
        (!data.is_none()).then(|| to_bytes(&data)).transpose()
    }

    /// A container or a COPY cannot mix formats.
    pub fn check_format(&self, binary: bool) -> PyResult<()> {
        if self.is_binary()? == binary {
            return Ok(());
        }
        Err(ProgrammingError::new_err(format!(
            "the dumper {} cannot be used here: the value must be in {} format",
            self.0.get_type().name()?,
            if binary { "binary" } else { "text" }
        )))
    }
}

impl<'py> Dumper<'_, 'py> {
    pub fn write_parameter(
        &self,
        value: &Value<'py>,
        format: Format,
        params: &mut Params,
    ) -> PyResult<()> {
        let (value, kind) = self.conversions.classify(value, format)?;
        let int64 = (kind == ValueKind::Int(UNTYPED))
            .then(|| value.extract::<i64>().ok())
            .flatten();
        let pushed = match (kind, int64) {
            (ValueKind::Null, _) => params.push_null(UNTYPED),
            (_, Some(number)) => match i32::try_from(number) {
                Ok(number) => params.push_binary(oid::INT4, &number.to_be_bytes()),
                Err(_) => params.push_binary(oid::INT8, &number.to_be_bytes()),
            },
            (ValueKind::Float(oid::FLOAT8), _) => {
                params.push_binary(oid::FLOAT8, &value.extract::<f64>()?.to_be_bytes())
            }
            (ValueKind::Bytes, _) => params.push_binary(oid::BYTEA, to_bytes(&value)?.as_bytes()),
            (ValueKind::Str, _) => {
                let text = value.cast::<PyString>()?.to_str()?;
                let oid = if format == Format::Binary {
                    oid::TEXT
                } else {
                    UNTYPED
                };
                params.push_text(oid, &self.settings.encode(self.py, text.as_bytes())?)
            }
            (ValueKind::Custom, _) => {
                let dumper = self.get_custom_dumper(&value, format)?;
                let (data, oid) = (dumper.dump(&value)?, dumper.get_oid()?);
                match data {
                    None => params.push_null(oid),
                    Some(data) if dumper.is_binary()? => params.push_binary(oid, data.as_bytes()),
                    Some(data) => params.push_text(oid, data.as_bytes()),
                }
            }
            _ => {
                let mut data = Vec::with_capacity(48);
                // A value without a type has no binary format, so it is sent as text even for `%b`.
                if format == Format::Binary
                    && !matches!(kind, ValueKind::Typed | ValueKind::Enum)
                    && let oid @ 1.. = self.infer_oid(&value, kind, format, 0)?
                {
                    self.write_builtin_binary(&value, oid, &mut data)?;
                    params.push_binary(oid, &data)
                } else {
                    let oid = self.write_value(&value, kind, &mut data, 0)?;
                    params.push_text(oid, &self.settings.encode(self.py, &data)?)
                }
            }
        };
        pushed.map_err(|error| errors::convert_error(self.py, error))
    }

    pub(super) fn get_custom_dumper(
        &self,
        value: &Value<'py>,
        format: Format,
    ) -> PyResult<CustomDumper<'py>> {
        let transformer = self.context.get_transformer(self.py)?;
        let dumper = transformer
            .call_method1(intern!(self.py, "get_dumper"), (value, format.to_letter()))?;
        Ok(CustomDumper(dumper))
    }
}

pub(super) fn check_depth(depth: usize) -> PyResult<()> {
    match depth <= MAX_DEPTH {
        true => Ok(()),
        false => Err(DataError::new_err(format!(
            "the value is nested more than {MAX_DEPTH} deep, or contains itself"
        ))),
    }
}

/// Replaces UTF-8 `out[start..]` with its string literal.
pub fn quote_text(out: &mut Vec<u8>, start: usize, standard_strings: bool) -> PyResult<()> {
    let text = &out[start..];
    let needs_escape_prefix = !standard_strings && text.contains(&b'\\');
    let quoting = Quoting {
        encoding: Encoding::from_name("UTF8"),
        standard_strings,
    };
    let quoted = quoting.quote_literal(text).map_err(|error| match error {
        QuoteError::Nul => DataError::new_err("PostgreSQL text cannot hold a NUL byte"),
        QuoteError::InvalidCharacter => DataError::new_err("a dumper's text is not UTF-8"),
    })?;
    out.truncate(start);
    out.extend_from_slice(if needs_escape_prefix { b" E" } else { b"" });
    out.extend_from_slice(&quoted);
    Ok(())
}

/// The class's `declared` type, or else that of an SQL literal. `int64` is `None` if it overflows.
pub(super) fn get_integer_oid(declared: u32, int64: Option<i64>) -> u32 {
    match (declared, int64.map(i32::try_from)) {
        (1.., _) => declared,
        (_, Some(Ok(_))) => oid::INT4,
        (_, Some(Err(_))) => oid::INT8,
        (_, None) => oid::NUMERIC,
    }
}

/// Writes the shortest text that reads back as `number` in type `oid`, as Python's `repr` does.
fn write_float(number: f64, oid: u32, out: &mut Vec<u8>) {
    let start = out.len();
    match number {
        f64::INFINITY => append(out, "Infinity"),
        f64::NEG_INFINITY => append(out, "-Infinity"),
        _ if oid == oid::FLOAT4 && f64::from(number as f32) == number => {
            append(out, format_args!("{:?}", number as f32))
        }
        _ => append(out, format_args!("{number:?}")),
    }
    if number.abs() >= 1e16
        && let Some(index) = memchr::memchr(b'e', &out[start..])
    {
        out.insert(start + index + 1, b'+');
    }
}

/// The keys and values of a mapping, alternating.
pub(super) fn list_hstore_items<'py>(
    mapping: &Value<'py>,
) -> PyResult<Vec<Option<Bound<'py, PyString>>>> {
    let mut items = Vec::new();
    for pair in mapping.cast::<PyMapping>()?.items()? {
        let (key, value): (Value<'py>, Option<Value<'py>>) = pair.extract()?;
        for item in [Some(key), value] {
            let item = item.map(Bound::cast_into::<PyString>).transpose();
            items.push(item.map_err(|error| {
                let class = error.into_inner().get_type();
                let name = class
                    .name()
                    .map(|name| name.to_string())
                    .unwrap_or_default();
                DataError::new_err(format!("hstore keys and values are strings, not {name}"))
            })?);
        }
    }
    Ok(items)
}

/// A range's brackets and bounds, or `None` if it is empty.
pub(super) fn extract_range<'py>(
    range: &Value<'py>,
) -> PyResult<Option<([u8; 2], [Value<'py>; 2])>> {
    let py = range.py();
    let brackets = range.getattr(intern!(py, "_bounds"))?;
    let Ok(brackets) = brackets.cast::<PyString>()?.to_str()?.as_bytes().try_into() else {
        return Ok(None);
    };
    let bounds = [
        range.getattr(intern!(py, "_lower"))?,
        range.getattr(intern!(py, "_upper"))?,
    ];
    Ok(Some((brackets, bounds)))
}

fn append(out: &mut Vec<u8>, text: impl Display) {
    write!(out, "{text}").expect("writing to a Vec cannot fail");
}

fn write_str(value: &Value<'_>, oid: u32, out: &mut Vec<u8>) -> PyResult<u32> {
    out.extend_from_slice(value.str()?.to_str()?.as_bytes());
    Ok(oid)
}

fn write_separated<'py>(
    items: &Value<'py>,
    [opening, separator, closing]: [u8; 3],
    out: &mut Vec<u8>,
    mut write: impl FnMut(&Value<'py>, &mut Vec<u8>) -> PyResult<()>,
) -> PyResult<()> {
    out.push(opening);
    for (index, item) in items.try_iter()?.enumerate() {
        if index > 0 {
            out.push(separator);
        }
        write(&item?, out)?;
    }
    out.push(closing);
    Ok(())
}

/// The common type of two items. `None` is the type of NULL.
#[inline]
pub(super) fn merge_types(a: Option<u32>, b: Option<u32>) -> PyResult<Option<u32>> {
    match (a, b) {
        (Some(a), Some(b)) if a != b => find_common_type(a, b).map(Some),
        _ => Ok(a.or(b)),
    }
}

/// The element type of SQL's `ARRAY[…]` with elements of types `a` and `b`.
fn find_common_type(a: u32, b: u32) -> PyResult<u32> {
    const WIDENING: [&[u32]; 2] = [
        &[
            oid::INT2,
            oid::INT4,
            oid::INT8,
            oid::NUMERIC,
            oid::FLOAT4,
            oid::FLOAT8,
        ],
        &[oid::CIDR, oid::INET],
    ];
    let widest = WIDENING.iter().find_map(|family| {
        let rank = |oid| family.iter().position(|&member| member == oid);
        Some(family[rank(a)?.max(rank(b)?)])
    });
    widest.ok_or_else(|| {
        let [a, b] = [a, b].map(|oid| match oid {
            UNTYPED => "text".into(),
            _ => oid::get_sql_name(oid).unwrap_or_else(|| format!("OID {oid}")),
        });
        DataError::new_err(format!("cannot send a list of mixed types: {a} and {b}"))
    })
}

pub(super) fn extract_date(date: &impl PyDateAccess) -> Date {
    Date {
        year: date.get_year(),
        month: date.get_month(),
        day: date.get_day(),
    }
}

pub(super) fn extract_time(time: &impl PyTimeAccess) -> Time {
    Time {
        hour: time.get_hour(),
        minute: time.get_minute(),
        second: time.get_second(),
        micros: time.get_microsecond(),
    }
}

pub(super) fn get_time_offset(time: &Bound<'_, PyTime>) -> PyResult<Option<i32>> {
    match (get_utc_offset(time, time.get_tzinfo())?, time.get_tzinfo()) {
        (None, Some(zone)) => Err(DataError::new_err(format!(
            "cannot send a time in zone '{zone}', which has no fixed offset: the offset depends on the date"
        ))),
        (offset, _) => Ok(offset),
    }
}

/// Seconds east of UTC, or `None` for a naive value.
pub(super) fn get_utc_offset(
    value: &Value<'_>,
    zone: Option<Bound<'_, PyTzInfo>>,
) -> PyResult<Option<i32>> {
    let py = value.py();
    let Some(zone) = zone else { return Ok(None) };
    if zone.is(PyTzInfo::utc(py)?) {
        return Ok(Some(0));
    }
    let Ok(offset) = value
        .call_method0(intern!(py, "utcoffset"))?
        .cast_into::<PyDelta>()
    else {
        return Ok(None);
    };
    if offset.get_microseconds() != 0 {
        return Err(DataError::new_err(
            "PostgreSQL's UTC offsets are whole seconds",
        ));
    }
    Ok(Some(offset.get_days() * 86_400 + offset.get_seconds()))
}
