//! Decodes the binary format.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyDelta, PyDeltaAccess, PyDict, PyFloat, PyList};
use rpool_core::types::binary::{self, Reader};
use rpool_core::types::oid::{self, Scalar, TypeKind};
use rpool_core::types::temporal::{Date, MICROS_PER_DAY, MICROS_PER_SECOND, Time};
use rpool_core::types::{TypeCatalog, scalar};

use super::load::{
    Decoder, DecoderScope, LoadResult, Loader, build_temporal_range_error, check_field_count,
};
use crate::cpython;
use crate::errors::DataError;

pub enum BinaryDecoder {
    Scalar(Scalar),
    Oid,
    Array(Box<Decoder>),
    Range(Box<Decoder>),
    Multirange(Box<Decoder>),
    /// An anonymous record, each field of which carries its type.
    Record {
        catalog: TypeCatalog,
        depth: usize,
    },
    Composite(Vec<Decoder>),
    /// The `load` method of a user's loader.
    Loader(Py<PyAny>),
}

impl<'py> Loader<'_, 'py> {
    pub(super) fn build_binary_decoder(
        &self,
        oid: u32,
        kind: TypeKind,
        scope: DecoderScope<'_>,
    ) -> PyResult<BinaryDecoder> {
        let inner = |oid| self.build_decoder(oid, scope).map(Box::new);
        Ok(match kind {
            TypeKind::Scalar(Scalar::Int) if oid == oid::OID => BinaryDecoder::Oid,
            TypeKind::Scalar(Scalar::Text) if oid::is_string_type(oid) => {
                BinaryDecoder::Scalar(Scalar::Text)
            }
            // Any other type's binary format is unknown, so it is returned as bytes.
            TypeKind::Scalar(Scalar::Text) | TypeKind::Domain(_) => {
                BinaryDecoder::Scalar(Scalar::Bytea)
            }
            TypeKind::Scalar(Scalar::Record) => BinaryDecoder::Record {
                catalog: scope.catalog.clone(),
                depth: scope.depth,
            },
            TypeKind::Scalar(scalar) => BinaryDecoder::Scalar(scalar),
            TypeKind::Array { element, .. } => BinaryDecoder::Array(inner(element)?),
            TypeKind::Range(bound) => BinaryDecoder::Range(inner(bound)?),
            TypeKind::Multirange(bound) => BinaryDecoder::Multirange(inner(bound)?),
        })
    }

    #[inline]
    pub(super) fn load_binary(&self, decoder: &BinaryDecoder, data: &[u8]) -> LoadResult<'py> {
        match decoder {
            BinaryDecoder::Scalar(Scalar::Int) => Ok(require(scalar::decode_binary_integer(data))?
                .into_pyobject(self.py)?
                .into_any()),
            BinaryDecoder::Scalar(scalar) => self.load_binary_scalar(*scalar, data),
            _ => self.load_binary_container(decoder, &mut Reader(data)),
        }
    }

    fn load_binary_container(
        &self,
        decoder: &BinaryDecoder,
        reader: &mut Reader<'_>,
    ) -> LoadResult<'py> {
        let py = self.py;
        match decoder {
            BinaryDecoder::Scalar(scalar) => self.load_binary_scalar(*scalar, reader.0),
            BinaryDecoder::Oid => Ok(require(reader.read_u32())?.into_pyobject(py)?.into_any()),
            BinaryDecoder::Array(element) => {
                let lengths = require(reader.read_array_header())?;
                self.load_dimensions(element, &lengths, reader)
            }
            BinaryDecoder::Range(bound) => self.load_binary_range(bound, reader),
            BinaryDecoder::Multirange(bound) => {
                let count = require(reader.read_count())?;
                let load = |_| {
                    self.load_binary_range(
                        bound,
                        &mut Reader(require(reader.read_field().flatten())?),
                    )
                };
                self.build_multirange((0..count).map(load).collect::<PyResult<_>>()?)
            }
            BinaryDecoder::Record { catalog, depth } => {
                let scope = DecoderScope {
                    catalog,
                    binary: true,
                    depth: *depth,
                };
                let count = require(reader.read_count())?;
                let load = |_| {
                    let decoder = self.build_decoder(require(reader.read_u32())?, scope)?;
                    self.load_next_field(&decoder, reader)
                };
                cpython::build_tuple(py, count, (0..count).map(load))
            }
            BinaryDecoder::Composite(decoders) => {
                check_field_count(decoders.len(), require(reader.read_count())?)?;
                let load = |decoder| {
                    let _type_oid = require(reader.read_u32())?;
                    self.load_next_field(decoder, reader)
                };
                cpython::build_tuple(py, decoders.len(), decoders.iter().map(load))
            }
            BinaryDecoder::Loader(load) => load.bind(py).call1((PyBytes::new(py, reader.0),)),
        }
    }

    #[inline]
    pub(super) fn load_next_field(
        &self,
        decoder: &Decoder,
        reader: &mut Reader<'_>,
    ) -> LoadResult<'py> {
        self.load_field(decoder, require(reader.read_field())?)
    }

    fn load_dimensions(
        &self,
        element: &Decoder,
        lengths: &[usize],
        reader: &mut Reader<'_>,
    ) -> LoadResult<'py> {
        let (&length, inner_lengths) = lengths.split_first().unwrap_or((&0, &[]));
        let mut items = Vec::with_capacity(length);
        for _ in 0..length {
            items.push(match inner_lengths {
                [] => self.load_next_field(element, reader)?,
                _ => self.load_dimensions(element, inner_lengths, reader)?,
            });
        }
        PyList::new(self.py, items).map(Bound::into_any)
    }

    fn load_binary_range(&self, bound: &Decoder, reader: &mut Reader<'_>) -> LoadResult<'py> {
        let [flags] = require(reader.read_bytes())?;
        let has_flag = |flag: u8| flags & flag != 0;
        if has_flag(binary::RANGE_EMPTY) {
            return self.build_range(None);
        }
        let mut load = |infinite_flag| match has_flag(infinite_flag) {
            true => Ok(self.build_none()),
            false => self.load_next_field(bound, reader),
        };
        let (lower, upper) = (
            load(binary::RANGE_LOWER_INFINITE)?,
            load(binary::RANGE_UPPER_INFINITE)?,
        );
        let [lower_index, upper_index] =
            [binary::RANGE_LOWER_INCLUSIVE, binary::RANGE_UPPER_INCLUSIVE]
                .map(|flag| usize::from(has_flag(flag)));
        self.build_range(Some((
            lower,
            upper,
            [["()", "(]"], ["[)", "[]"]][lower_index][upper_index],
        )))
    }

    fn load_binary_scalar(&self, scalar: Scalar, data: &[u8]) -> LoadResult<'py> {
        let py = self.py;
        let mut reader = Reader(data);
        let integer = || require(scalar::decode_binary_integer(data));
        match scalar {
            Scalar::Text => cpython::build_string(py, &self.settings.decode(py, data)?),
            Scalar::Bytea | Scalar::Record => Ok(PyBytes::new(py, data).into_any()),
            Scalar::Bool => Ok(PyBool::new(py, data != [0]).to_owned().into_any()),
            Scalar::Int => Ok(integer()?.into_pyobject(py)?.into_any()),
            Scalar::Float => {
                let number = match data.try_into() {
                    Ok(float4) => f32::from_be_bytes(float4).into(),
                    Err(_) => f64::from_be_bytes(require(data.try_into().ok())?),
                };
                Ok(PyFloat::new(py, number).into_any())
            }
            Scalar::Numeric => {
                self.load_scalar(scalar, require(binary::decode_numeric(data))?.as_bytes())
            }
            Scalar::Inet | Scalar::Cidr => {
                self.load_scalar(scalar, require(binary::decode_inet(data))?.as_bytes())
            }
            Scalar::Uuid => self.build_uuid(u128::from_be_bytes(require(data.try_into().ok())?)),
            Scalar::Json => {
                // Only `jsonb` has the version byte, and no JSON text starts with it.
                let text = data.strip_prefix(&[binary::JSONB_VERSION]).unwrap_or(data);
                self.load_json(&self.settings.decode(py, text)?)
            }
            Scalar::Hstore => {
                let (pairs, text) = (PyDict::new(py), Decoder::Text(Scalar::Text));
                for _ in 0..require(reader.read_count())? {
                    let key = self.load_next_field(&text, &mut reader)?;
                    pairs.set_item(key, self.load_next_field(&text, &mut reader)?)?;
                }
                Ok(pairs.into_any())
            }
            Scalar::Date => self.build_date(convert_days(scalar, integer()?)?),
            Scalar::Time | Scalar::TimeTz => {
                let micros = require(reader.read_i64())?;
                if !(0..MICROS_PER_DAY).contains(&micros) {
                    return Err(build_temporal_range_error(scalar, b"24:00:00"));
                }
                // PostgreSQL counts seconds west of UTC.
                let zone = reader
                    .read_i32()
                    .map(|west| self.build_fixed_zone(west.saturating_neg()));
                self.build_time(Time::from_micros(micros), zone.transpose()?.as_ref())
            }
            Scalar::Timestamp => {
                let micros = integer()?;
                let date = convert_days(scalar, micros.div_euclid(MICROS_PER_DAY))?;
                self.build_datetime(date, Time::from_micros(micros), None)
            }
            Scalar::TimestampTz => {
                let micros = integer()?;
                self.convert_to_session_zone(micros)?
                    .map_or_else(|| self.build_extreme_instant(micros), Ok)
            }
            Scalar::Interval => self
                .build_delta(require(binary::decode_interval(data))?)
                .unwrap_or_else(|| Err(build_temporal_range_error(scalar, b"interval"))),
        }
    }

    /// Within hours of the ends of Python's range, only the local time can be represented.
    #[cold]
    fn build_extreme_instant(&self, utc_micros: i64) -> LoadResult<'py> {
        let py = self.py;
        let limit = imported!(py, "datetime", "datetime")?.getattr(if utc_micros < 0 {
            "min"
        } else {
            "max"
        })?;
        let offset = self
            .settings
            .get_zone(py)?
            .call_method1(intern!(py, "utcoffset"), (limit,))?;
        let offset = offset.cast::<PyDelta>()?;
        let offset = offset.get_days() * 86_400 + offset.get_seconds();
        let micros = utc_micros.saturating_add(i64::from(offset) * MICROS_PER_SECOND);
        let date = convert_days(Scalar::TimestampTz, micros.div_euclid(MICROS_PER_DAY))?;
        self.build_datetime(
            date,
            Time::from_micros(micros),
            Some(&self.build_fixed_zone(offset)?),
        )
    }
}

#[inline]
fn convert_days(scalar: Scalar, days: i64) -> PyResult<Date> {
    Date::from_days(days).ok_or_else(|| {
        let description: &[u8] = if days < 0 {
            b"-infinity or BC"
        } else {
            b"infinity or after 9999"
        };
        build_temporal_range_error(scalar, description)
    })
}

#[inline]
pub(super) fn require<T>(decoded: Option<T>) -> PyResult<T> {
    decoded.ok_or_else(|| DataError::new_err("the binary data is not a value of the expected type"))
}
