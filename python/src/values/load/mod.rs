//! Decodes the text format.

mod selection;

use pyo3::exceptions::{PyOverflowError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{
    PyBool, PyBytes, PyDate, PyDateTime, PyDelta, PyDict, PyFloat, PyList, PyString, PyTime,
    PyTuple, PyType, PyTzInfo,
};
use rpool_core::quote::unescape_bytea;
use rpool_core::types::TypeCatalog;
use rpool_core::types::nested::{self, Item, Token};
use rpool_core::types::oid::{self, Scalar, TypeKind};
use rpool_core::types::scalar;
use rpool_core::types::temporal::{self, Date, MICROS_PER_DAY, MICROS_PER_SECOND, Time};
use rpool_core::{Column, Row};

use super::Context;
use super::conversions::Conversions;
use super::load_binary::BinaryDecoder;
use super::settings::Settings;
use crate::cpython;
use crate::errors::{DataError, NotSupportedError};

pub(super) type LoadResult<'py> = PyResult<Bound<'py, PyAny>>;

/// Limits recursion through anonymous records and registered types, which can refer to themselves.
const MAX_TYPE_DEPTH: usize = 100;

/// How to read the values of one column.
pub enum Decoder {
    Text(Scalar),
    Binary(BinaryDecoder),
    Array(Box<Decoder>, u8),
    Range(Box<Decoder>),
    Multirange(Box<Decoder>),
    /// An anonymous record, whose fields are all read as `text`.
    Record(Box<Decoder>),
    Composite(Vec<Decoder>),
    /// A user's function, which takes UTF-8.
    Function(Py<PyAny>),
    /// The `load` method of a user's loader, which takes the client encoding.
    Loader(Py<PyAny>),
}

/// What a decoder is built from, apart from its type.
#[derive(Clone, Copy)]
pub struct DecoderScope<'a> {
    pub catalog: &'a TypeCatalog,
    pub binary: bool,
    pub depth: usize,
}

impl<'a> DecoderScope<'a> {
    pub fn new(catalog: &'a TypeCatalog, binary: bool) -> Self {
        Self {
            catalog,
            binary,
            depth: 0,
        }
    }
}

pub struct Loader<'a, 'py> {
    pub py: Python<'py>,
    pub context: &'a Context,
    pub conversions: &'a Conversions,
    pub settings: &'a Settings,
}

impl<'py> Loader<'_, 'py> {
    #[inline]
    pub fn load_row(&self, decoders: &[Decoder], row: &Row) -> LoadResult<'py> {
        let values = decoders.iter().zip(row.fields());
        let values = values.map(|(decoder, field)| self.load_field(decoder, field));
        cpython::build_tuple(self.py, decoders.len(), values)
    }

    /// Reads a value as the server sent it.
    #[inline]
    pub fn load_field(&self, decoder: &Decoder, field: Option<&[u8]>) -> LoadResult<'py> {
        match (decoder, field) {
            (_, None) => Ok(self.build_none()),
            (Decoder::Binary(decoder), Some(data)) => self.load_binary(decoder, data),
            (_, Some(text)) if self.settings.utf8 => self.load_text(decoder, text),
            (_, Some(text)) => self.load_text(decoder, &self.settings.decode(self.py, text)?),
        }
    }

    pub(super) fn build_none(&self) -> Bound<'py, PyAny> {
        self.py.None().into_bound(self.py)
    }

    #[inline]
    pub fn load_item(&self, decoder: &Decoder, item: Item) -> LoadResult<'py> {
        item.map_or_else(
            || Ok(self.build_none()),
            |text| self.load_text(decoder, &text),
        )
    }

    /// Reads UTF-8 `text`.
    #[inline]
    pub fn load_text(&self, decoder: &Decoder, text: &[u8]) -> LoadResult<'py> {
        match decoder {
            Decoder::Text(Scalar::Text) => cpython::build_string(self.py, text),
            _ => self.parse_text(decoder, text),
        }
    }

    fn parse_text(&self, decoder: &Decoder, text: &[u8]) -> LoadResult<'py> {
        match decoder {
            Decoder::Text(scalar) => self.load_scalar(*scalar, text),
            Decoder::Binary(decoder) => self.load_binary(decoder, text),
            Decoder::Array(element, delimiter) => self.load_array(element, *delimiter, text),
            Decoder::Range(bound) => {
                let range = nested::parse_range(&mut &*text)
                    .ok_or_else(|| build_decode_error("range", text))?;
                self.load_range(bound, range)
            }
            Decoder::Multirange(bound) => {
                let ranges = nested::parse_multirange(text)
                    .ok_or_else(|| build_decode_error("multirange", text))?;
                let ranges = ranges
                    .into_iter()
                    .map(|range| self.load_range(bound, range));
                self.build_multirange(ranges.collect::<PyResult<_>>()?)
            }
            Decoder::Record(field) => self.load_record(field, text),
            Decoder::Composite(decoders) => {
                let mut fields =
                    nested::parse_record(text).ok_or_else(|| build_decode_error("record", text))?;
                // A record of one NULL has the same text as a record without fields.
                fields.resize(fields.len().max(decoders.len().min(1)), None);
                check_field_count(decoders.len(), fields.len())?;
                let values = decoders
                    .iter()
                    .zip(fields)
                    .map(|(decoder, field)| self.load_item(decoder, field));
                cpython::build_tuple(self.py, decoders.len(), values)
            }
            Decoder::Function(load) => load.bind(self.py).call1((PyBytes::new(self.py, text),)),
            Decoder::Loader(load) => load
                .bind(self.py)
                .call1((PyBytes::new(self.py, &self.settings.encode(self.py, text)?),)),
        }
    }

    fn load_record(&self, decoder: &Decoder, text: &[u8]) -> LoadResult<'py> {
        let fields =
            nested::parse_record(text).ok_or_else(|| build_decode_error("record", text))?;
        let load = |field| self.load_item(decoder, field);
        cpython::build_tuple(self.py, fields.len(), fields.into_iter().map(load))
    }

    pub(super) fn load_scalar(&self, scalar: Scalar, text: &[u8]) -> LoadResult<'py> {
        let py = self.py;
        let string = || cpython::build_string(py, text);
        let invalid = |type_name| move || build_decode_error(type_name, text);
        Ok(match scalar {
            Scalar::Text => string()?,
            Scalar::Bool => PyBool::new(py, text == b"t").to_owned().into_any(),
            Scalar::Int => scalar::parse_integer(text)
                .ok_or_else(invalid("int"))?
                .into_pyobject(py)?
                .into_any(),
            Scalar::Float => {
                PyFloat::new(py, scalar::parse_float(text).ok_or_else(invalid("float"))?).into_any()
            }
            Scalar::Numeric => imported!(py, "decimal", "Decimal")?.call1((string()?,))?,
            Scalar::Bytea => PyBytes::new(py, &unescape_bytea(text)).into_any(),
            Scalar::Uuid => {
                self.build_uuid(scalar::parse_uuid(text).ok_or_else(invalid("UUID"))?)?
            }
            Scalar::Json => self.load_json(text)?,
            Scalar::Inet if text.contains(&b'/') => {
                imported!(py, "ipaddress", "ip_interface")?.call1((string()?,))?
            }
            Scalar::Inet => imported!(py, "ipaddress", "ip_address")?.call1((string()?,))?,
            Scalar::Cidr => imported!(py, "ipaddress", "ip_network")?.call1((string()?,))?,
            Scalar::Hstore => {
                let pairs = PyDict::new(py);
                for (key, value) in nested::parse_hstore(text).ok_or_else(invalid("hstore"))? {
                    pairs.set_item(
                        cpython::build_string(py, &key)?,
                        self.load_item(&Decoder::Text(Scalar::Text), value)?,
                    )?;
                }
                pairs.into_any()
            }
            Scalar::Record => self.load_record(&Decoder::Text(Scalar::Text), text)?,
            Scalar::Date
            | Scalar::Time
            | Scalar::TimeTz
            | Scalar::Timestamp
            | Scalar::TimestampTz
            | Scalar::Interval => match self.load_temporal(scalar, text) {
                Some(Err(error)) if !error.is_instance_of::<PyValueError>(py) => return Err(error),
                Some(Ok(value)) => value,
                _ => return Err(self.build_temporal_error(scalar, text)),
            },
        })
    }

    fn load_temporal(&self, scalar: Scalar, text: &[u8]) -> Option<LoadResult<'py>> {
        let day_first = self.settings.day_first;
        if self.is_in_unreported_style(scalar, text) {
            return None;
        }
        Some(match scalar {
            Scalar::Date => self.build_date(temporal::parse_date(text, day_first)?),
            Scalar::Time => self.build_time(temporal::parse_time(text)?, None),
            Scalar::TimeTz => {
                let (time, offset) = temporal::parse_time_with_offset(text)?;
                self.build_fixed_zone(offset)
                    .and_then(|zone| self.build_time(time, Some(&zone)))
            }
            Scalar::Timestamp => {
                let (date, time) = temporal::parse_timestamp(text, day_first)?;
                self.build_datetime(date, time, None)
            }
            Scalar::TimestampTz => {
                let (date, time, offset) = temporal::parse_timestamp_with_offset(text)?;
                self.build_instant(date, time, offset)
            }
            _ => self.build_delta(temporal::parse_interval(text)?)?,
        })
    }

    /// `None` if `micros` is outside the range of `timedelta`.
    pub(super) fn build_delta(&self, micros: i128) -> Option<LoadResult<'py>> {
        let days = micros.div_euclid(MICROS_PER_DAY.into());
        (days.abs() <= 999_999_999).then_some(())?;
        let rest = micros.rem_euclid(MICROS_PER_DAY.into()) as i64;
        let (seconds, micros) = (rest / MICROS_PER_SECOND, rest % MICROS_PER_SECOND);
        Some(
            PyDelta::new(self.py, days as i32, seconds as i32, micros as i32, false)
                .map(Bound::into_any),
        )
    }

    /// A statement changed DateStyle for itself, so the order of day and month is not known.
    fn is_in_unreported_style(&self, scalar: Scalar, text: &[u8]) -> bool {
        self.settings.iso_dates
            && matches!(
                scalar,
                Scalar::Date | Scalar::Timestamp | Scalar::TimestampTz
            )
            && matches!(text.first_chunk::<10>(), Some([_, _, b'/' | b'-', _, _, b'/' | b'-', year @ ..]) if year.iter().all(u8::is_ascii_digit))
    }

    #[cold]
    fn build_temporal_error(&self, scalar: Scalar, text: &[u8]) -> PyErr {
        match scalar {
            _ if self.is_in_unreported_style(scalar, text) => NotSupportedError::new_err(
                "cannot read a date from a request that changed DateStyle: set it in a request of its own",
            ),
            Scalar::TimestampTz if !self.settings.iso_dates && !text.ends_with(b"infinity") => {
                DateStyleError::new_err(format!(
                    "cannot read a timestamptz under DateStyle '{}', which abbreviates its zone: set DateStyle to ISO",
                    self.settings.date_style
                ))
            }
            _ => build_temporal_range_error(scalar, text),
        }
    }

    pub(super) fn build_date(&self, date: Date) -> LoadResult<'py> {
        PyDate::new(self.py, date.year, date.month, date.day).map(Bound::into_any)
    }

    pub(super) fn build_time(
        &self,
        time: Time,
        zone: Option<&Bound<'py, PyTzInfo>>,
    ) -> LoadResult<'py> {
        PyTime::new(
            self.py,
            time.hour,
            time.minute,
            time.second,
            time.micros,
            zone,
        )
        .map(Bound::into_any)
    }

    pub(super) fn build_datetime(
        &self,
        date: Date,
        time: Time,
        zone: Option<&Bound<'py, PyTzInfo>>,
    ) -> LoadResult<'py> {
        let (
            Date { year, month, day },
            Time {
                hour,
                minute,
                second,
                micros,
            },
        ) = (date, time);
        PyDateTime::new(
            self.py, year, month, day, hour, minute, second, micros, zone,
        )
        .map(Bound::into_any)
    }

    pub(super) fn build_fixed_zone(&self, offset: i32) -> PyResult<Bound<'py, PyTzInfo>> {
        PyTzInfo::fixed_offset(self.py, PyDelta::new(self.py, 0, offset, 0, true)?)
    }

    /// Converts a local time at UTC offset `offset` to the session's time zone.
    fn build_instant(&self, date: Date, time: Time, offset: i32) -> LoadResult<'py> {
        let zone = self.settings.get_zone(self.py)?;
        if self.settings.utc && offset == 0 {
            return self.build_datetime(date, time, Some(zone));
        }
        let micros = date.to_days() * MICROS_PER_DAY + time.to_micros()
            - i64::from(offset) * MICROS_PER_SECOND;
        match self.convert_to_session_zone(micros)? {
            Some(local) => Ok(local),
            // Within hours of the ends of Python's range, only the local time can be represented.
            None => self.build_datetime(date, time, Some(&self.build_fixed_zone(offset)?)),
        }
    }

    /// `None` if the instant `micros` is outside Python's range, in UTC or in the session's zone.
    pub(super) fn convert_to_session_zone(
        &self,
        micros: i64,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        let Some(date) = Date::from_days(micros.div_euclid(MICROS_PER_DAY)) else {
            return Ok(None);
        };
        let zone = self.settings.get_zone(self.py)?;
        let utc = self.build_datetime(date, Time::from_micros(micros), Some(zone))?;
        if self.settings.utc {
            return Ok(Some(utc));
        }
        match zone.call_method1(intern!(self.py, "fromutc"), (utc,)) {
            Err(error) if error.is_instance_of::<PyOverflowError>(self.py) => Ok(None),
            local => local.map(Some),
        }
    }

    /// Fills the slots as unpickling does: `UUID.__init__` is ten times slower.
    pub(super) fn build_uuid(&self, value: u128) -> LoadResult<'py> {
        let py = self.py;
        let uuid = imported!(py, "rpool._loading", "allocate_uuid")?.call0()?;
        cpython::set_slot(
            &uuid,
            intern!(py, "int"),
            &value.into_pyobject(py)?.into_any(),
        )?;
        cpython::set_slot(
            &uuid,
            intern!(py, "is_safe"),
            imported!(py, "rpool._loading", "UUID_SAFETY")?,
        )?;
        Ok(uuid)
    }

    pub(super) fn load_json(&self, text: &[u8]) -> LoadResult<'py> {
        let py = self.py;
        if let Some(loads) = self.conversions.find_json_loads(py) {
            return loads.call1((PyBytes::new(py, text),));
        }
        let document = PyString::from_bytes(py, text.trim_ascii())?;
        match imported!(py, "rpool._loading", "scan_json")?.call1((document, 0)) {
            Ok(scanned) => scanned.cast::<PyTuple>()?.get_item(0),
            Err(error) if error.is_instance_of::<pyo3::exceptions::PyStopIteration>(py) => {
                Err(build_decode_error("JSON value", text))
            }
            error => error,
        }
    }

    fn load_array(&self, element: &Decoder, delimiter: u8, text: &[u8]) -> LoadResult<'py> {
        // One stack for the items of all open lists, so that each list is allocated at its final
        // size.
        let mut values = Vec::with_capacity(32);
        let (mut starts, mut depth) = ([0; nested::MAX_DIMENSIONS], 0);
        let mut tokens = nested::ArrayTokenizer::new(text, delimiter);
        let is_integer_array = matches!(element, Decoder::Text(Scalar::Int));
        loop {
            while is_integer_array && let Some(number) = tokens.next_integer() {
                values.push(number.into_pyobject(self.py)?.into_any());
            }
            match tokens.next() {
                Some(Token::Open) if depth < starts.len() => {
                    starts[depth] = values.len();
                    depth += 1;
                }
                Some(Token::Item(item)) if depth > 0 => values.push(self.load_item(element, item)?),
                Some(Token::Close) if depth > 0 => {
                    depth -= 1;
                    let list = PyList::new(self.py, values.drain(starts[depth]..))?.into_any();
                    if depth == 0 {
                        return Ok(list);
                    }
                    values.push(list);
                }
                _ => return Err(build_decode_error("list", text)),
            }
        }
    }

    fn load_range(&self, bound: &Decoder, range: nested::Range) -> LoadResult<'py> {
        self.build_range(match range {
            nested::Range::Empty => None,
            nested::Range::Between {
                lower,
                upper,
                bounds,
            } => Some((
                self.load_item(bound, lower)?,
                self.load_item(bound, upper)?,
                bounds,
            )),
        })
    }

    /// `fields` are the lower bound, the upper bound and the brackets. `None` is the empty range.
    pub(super) fn build_range(
        &self,
        fields: Option<(Bound<'py, PyAny>, Bound<'py, PyAny>, &str)>,
    ) -> LoadResult<'py> {
        let class = match &self.conversions.range_classes {
            Some((class, _)) => class.bind(self.py),
            None => imported!(self.py, "rpool.types.range", "Range")?,
        };
        match fields {
            Some(fields) => class.call1(fields),
            None => class.call1((self.build_none(), self.build_none(), "[)", true)),
        }
    }

    pub(super) fn build_multirange(&self, ranges: Vec<Bound<'py, PyAny>>) -> LoadResult<'py> {
        let class = match &self.conversions.range_classes {
            Some((_, class)) => class.bind(self.py),
            None => imported!(self.py, "rpool.types.multirange", "Multirange")?,
        };
        class.call1((ranges,))
    }
}

/// What `register_loader` was given.
enum LoaderEntry {
    Function,
    /// One of rpool's loader classes, unmodified. It reads the type with this OID.
    Builtin(u32),
    Class,
}

impl LoaderEntry {
    fn parse(loader: &Bound<'_, PyAny>) -> PyResult<Self> {
        let py = loader.py();
        if !loader.is_instance_of::<PyType>() {
            return Ok(Self::Function);
        }
        Ok(
            match loader
                .getattr_opt(intern!(py, "_native_oid"))?
                .map(|oid| oid.extract())
                .transpose()?
            {
                Some(oid @ 1..) => Self::Builtin(oid),
                None if !loader.hasattr(intern!(py, "load"))? => Self::Function,
                _ => Self::Class,
            },
        )
    }
}

pyo3::import_exception!(rpool._loading, DateStyleError);

pub(super) fn check_field_count(expected: usize, actual: usize) -> PyResult<()> {
    match expected == actual {
        true => Ok(()),
        false => Err(DataError::new_err(format!(
            "the composite type was registered with {expected} fields, but the value has {actual}"
        ))),
    }
}

/// For a value that Python cannot represent. `text` is the value, or describes it.
#[cold]
pub(super) fn build_temporal_range_error(scalar: Scalar, text: &[u8]) -> PyErr {
    let name = match scalar {
        Scalar::Interval => return build_decode_error("timedelta (at most 999999999 days)", text),
        Scalar::Time | Scalar::TimeTz => return build_decode_error("time (before 24:00)", text),
        Scalar::Date => "date",
        _ => "timestamp",
    };
    let is_too_small = text.starts_with(b"-infinity") || text.ends_with(b" BC");
    DataError::new_err(format!(
        "{name} too {}: cannot read {:?} as a Python date (years 1 to 9999)",
        if is_too_small { "small" } else { "large" },
        get_excerpt(text)
    ))
}

#[cold]
pub(super) fn build_decode_error(type_name: &str, text: &[u8]) -> PyErr {
    DataError::new_err(format!(
        "cannot read {:?} as a Python {type_name}",
        get_excerpt(text)
    ))
}

fn get_excerpt(text: &[u8]) -> std::borrow::Cow<'_, str> {
    String::from_utf8_lossy(&text[..text.len().min(100)])
}
