//! Serializes Python values in binary format, where the type must be known before the value.

use pyo3::exceptions::{PyOverflowError, PyTypeError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{
    PyDate, PyDateTime, PyDelta, PyDeltaAccess, PyList, PyString, PyTime, PyTzInfoAccess,
};
use rpool_core::types::binary;
use rpool_core::types::oid::{self, Scalar, TypeKind, UNTYPED};
use rpool_core::types::temporal::{MICROS_PER_DAY, MICROS_PER_SECOND};

use super::Format;
use super::conversions::{Typed, to_bytes};
use super::dump::{
    CustomDumper, Dumper, Value, check_depth, extract_date, extract_range, extract_time,
    get_integer_oid, get_time_offset, get_utc_offset, list_hstore_items, merge_types,
};
use super::kind::ValueKind;
use crate::errors::{DataError, ProgrammingError};

/// Selects the dumper of a COPY column, or of the items of a container.
pub enum Target {
    /// The value's class selects it. In binary format, a built-in class is written as this type,
    /// or as its own if this is `UNTYPED`.
    ByClass(u32),
    /// rpool's dumper for this type.
    Type(u32),
    /// An instance of the user's dumper for the type.
    Dumper(Py<PyAny>),
}

impl<'py> Dumper<'_, 'py> {
    pub fn find_target(&self, oid: u32, binary: bool) -> PyResult<Target> {
        if self.conversions.has_oid_dumper(self.py, oid, binary)? {
            let transformer = self.context.get_transformer(self.py)?;
            let dumper =
                transformer.call_method1(intern!(self.py, "_get_dumper_by_oid"), (oid, binary))?;
            return Ok(Target::Dumper(dumper.unbind()));
        }
        let is_typed = match self.find_type_kind(oid)? {
            Some(TypeKind::Scalar(Scalar::Text)) => binary && oid::is_string_type(oid),
            Some(TypeKind::Scalar(Scalar::Json)) => true,
            Some(TypeKind::Array { element, .. }) if !binary => {
                !matches!(self.find_target(element, false)?, Target::ByClass(_))
            }
            // Any other value's text does not depend on the column's type.
            kind => binary && kind.is_some(),
        };
        Ok(if is_typed {
            Target::Type(oid)
        } else {
            Target::ByClass(oid)
        })
    }

    /// The type that `value` is sent as, without the user's conversions for its own class.
    pub fn infer_builtin_oid(&self, value: &Value<'py>, format: Format) -> PyResult<u32> {
        let kind = self.conversions.find_builtin_kind(value)?;
        kind.map_or(Ok(UNTYPED), |kind| self.infer_oid(value, kind, format, 0))
    }

    pub(super) fn infer_oid(
        &self,
        value: &Value<'py>,
        kind: ValueKind,
        format: Format,
        depth: usize,
    ) -> PyResult<u32> {
        Ok(match kind {
            ValueKind::Str | ValueKind::Enum if format == Format::Binary => oid::TEXT,
            ValueKind::Null
            | ValueKind::Str
            | ValueKind::Enum
            | ValueKind::Tuple
            | ValueKind::Dict => UNTYPED,
            ValueKind::Bool => oid::BOOL,
            ValueKind::Int(declared) => get_integer_oid(declared, value.extract().ok()),
            ValueKind::Float(declared) | ValueKind::Json(declared) => declared,
            ValueKind::Bytes | ValueKind::BytesWrapper => oid::BYTEA,
            ValueKind::Decimal => oid::NUMERIC,
            ValueKind::Uuid => oid::UUID,
            ValueKind::Date => oid::DATE,
            ValueKind::Time => get_time_offset(value.cast()?)?.map_or(oid::TIME, |_| oid::TIMETZ),
            ValueKind::DateTime => get_utc_offset(value, value.cast::<PyDateTime>()?.get_tzinfo())?
                .map_or(oid::TIMESTAMP, |_| oid::TIMESTAMPTZ),
            ValueKind::Delta => oid::INTERVAL,
            ValueKind::Inet => oid::INET,
            ValueKind::Cidr => oid::CIDR,
            // It holds text, so a container of it has no binary format.
            ValueKind::Typed if format == Format::Binary => UNTYPED,
            ValueKind::Typed => value.cast::<Typed>()?.get().oid,
            ValueKind::Custom => self.get_custom_dumper(value, format)?.get_oid()?,
            ValueKind::List => match self.infer_item_oid(value, kind, format, depth)? {
                Some(element) => self.conversions.find_array_type(self.py, element)?.0,
                None => UNTYPED,
            },
            ValueKind::Range(_) | ValueKind::Multirange(_) => self.get_range_oid(
                value,
                kind,
                self.infer_item_oid(value, kind, format, depth)?,
            )?,
        })
    }

    /// The common type of a list's elements or of a range's bounds. `None` if all are NULL.
    fn infer_item_oid(
        &self,
        container: &Value<'py>,
        container_kind: ValueKind,
        format: Format,
        depth: usize,
    ) -> PyResult<Option<u32>> {
        check_depth(depth)?;
        let items: Vec<_> = match container_kind {
            ValueKind::Range(_) => {
                extract_range(container)?.map_or_default(|(_, bounds)| bounds.into())
            }
            _ => container.try_iter()?.collect::<PyResult<_>>()?,
        };
        items.iter().try_fold(None, |common, item| {
            let found = match (container_kind, self.conversions.classify(item, format)?) {
                (ValueKind::Multirange(_), _) => {
                    self.infer_item_oid(item, ValueKind::Range(UNTYPED), format, depth + 1)?
                }
                (_, (_, ValueKind::Null)) => None,
                (ValueKind::List, (item, ValueKind::List)) => {
                    self.infer_item_oid(&item, container_kind, format, depth + 1)?
                }
                (_, (item, kind)) => Some(self.infer_oid(&item, kind, format, depth + 1)?),
            };
            merge_types(common, self.omit_untyped_range(item, found)?)
        })
    }

    /// Appends `value` with its length. Returns false if it is NULL.
    #[inline]
    pub(super) fn write_binary_field(
        &self,
        value: &Value<'py>,
        target: &Target,
        out: &mut Vec<u8>,
        depth: usize,
    ) -> PyResult<bool> {
        write_with_length(out, |out| match target {
            _ if value.is_none() => Ok(false),
            Target::Type(oid) => self.write_as_type(value, *oid, out, depth),
            Target::ByClass(oid) => self.write_by_class(value, *oid, out, depth),
            Target::Dumper(dumper) => {
                write_custom(&CustomDumper(dumper.bind(self.py).clone()), value, out)
            }
        })
    }

    /// The user's converter applies only to a value that the type does not accept.
    #[inline]
    fn write_as_type(
        &self,
        value: &Value<'py>,
        oid: u32,
        out: &mut Vec<u8>,
        depth: usize,
    ) -> PyResult<bool> {
        let start = out.len();
        let Err(error) = self.write_typed(value, oid, false, out, depth) else {
            return Ok(true);
        };
        if !error.is_instance_of::<PyTypeError>(self.py) {
            return Err(error);
        }
        out.truncate(start);
        match self.conversions.convert(value)?.ok_or(error)? {
            converted if converted.is_none() => Ok(false),
            converted => self
                .write_typed(&converted, oid, false, out, depth)
                .map(|()| true),
        }
    }

    fn write_by_class(
        &self,
        value: &Value<'py>,
        oid: u32,
        out: &mut Vec<u8>,
        depth: usize,
    ) -> PyResult<bool> {
        let (value, kind) = self.conversions.classify(value, Format::Binary)?;
        let oid = match kind {
            ValueKind::Null => return Ok(false),
            ValueKind::Custom => {
                return write_custom(
                    &self.get_custom_dumper(&value, Format::Binary)?,
                    &value,
                    out,
                );
            }
            _ if oid == UNTYPED => self.infer_oid(&value, kind, Format::Binary, depth)?,
            _ => oid,
        };
        self.write_typed(&value, oid, true, out, depth)
            .map(|()| true)
    }

    /// Appends `value` as type `oid`. The user's conversions apply only to its elements.
    pub fn write_builtin_binary(
        &self,
        value: &Value<'py>,
        oid: u32,
        out: &mut Vec<u8>,
    ) -> PyResult<()> {
        self.write_typed(value, oid, true, out, 0)
    }

    /// With `by_class`, the classes of a container's items select their dumpers. Otherwise `oid` does.
    #[inline]
    fn write_typed(
        &self,
        value: &Value<'py>,
        oid: u32,
        by_class: bool,
        out: &mut Vec<u8>,
        depth: usize,
    ) -> PyResult<()> {
        let written = match oid {
            oid::INT2 => value
                .extract()
                .map(|number: i16| out.extend(number.to_be_bytes())),
            oid::INT4 => value
                .extract()
                .map(|number: i32| out.extend(number.to_be_bytes())),
            oid::INT8 => value
                .extract()
                .map(|number: i64| out.extend(number.to_be_bytes())),
            oid::OID => value
                .extract()
                .map(|number: u32| out.extend(number.to_be_bytes())),
            oid::FLOAT8 => value
                .extract()
                .map(|number: f64| out.extend(number.to_be_bytes())),
            oid::FLOAT4 => value
                .extract()
                .and_then(narrow_float)
                .map(|number| out.extend(number.to_be_bytes())),
            _ if oid::is_string_type(oid)
                && let Ok(text) = value.cast::<PyString>() =>
            {
                return self.write_string(text, out);
            }
            _ => return self.write_non_primitive(value, oid, by_class, out, depth),
        };
        written.map_err(|error| match error {
            _ if error.is_instance_of::<PyOverflowError>(self.py) => self.build_range_error(oid),
            _ if error.is_instance_of::<PyTypeError>(self.py) => self.build_type_error(value, oid),
            _ => error,
        })
    }

    fn write_non_primitive(
        &self,
        value: &Value<'py>,
        oid: u32,
        by_class: bool,
        out: &mut Vec<u8>,
        depth: usize,
    ) -> PyResult<()> {
        check_depth(depth)?;
        let kind = self.conversions.find_builtin_kind(value)?;
        let get_target = |oid| match by_class {
            true => Ok(Target::ByClass(oid)),
            false => self.find_target(oid, true),
        };
        let type_kind = match (oid, kind) {
            // A range's binary format does not name its type.
            (UNTYPED, Some(kind @ (ValueKind::Range(_) | ValueKind::Multirange(_)))) => {
                let bound = self
                    .infer_item_oid(value, kind, Format::Binary, depth)?
                    .unwrap_or(UNTYPED);
                Some(match kind {
                    ValueKind::Range(_) => TypeKind::Range(bound),
                    _ => TypeKind::Multirange(bound),
                })
            }
            _ => self.find_type_kind(oid)?,
        };
        match (type_kind, kind) {
            (Some(TypeKind::Scalar(scalar)), _)
                if scalar != Scalar::Text || oid::is_string_type(oid) =>
            {
                self.write_scalar(value, kind, oid, scalar, out)
            }
            (Some(TypeKind::Array { element, .. }), Some(ValueKind::List)) => {
                let lengths = measure_dimensions(value)?;
                binary::write_array_header(&lengths, element, out);
                self.write_elements(value, &lengths, &get_target(element)?, out, depth)
            }
            (Some(TypeKind::Range(bound)), Some(ValueKind::Range(_))) => {
                self.write_binary_range(value, &get_target(bound)?, out, depth)
            }
            (Some(TypeKind::Multirange(bound)), Some(ValueKind::Multirange(_))) => {
                let (ranges, target) = (
                    value.try_iter()?.collect::<PyResult<Vec<_>>>()?,
                    get_target(bound)?,
                );
                out.extend((ranges.len() as u32).to_be_bytes());
                for range in &ranges {
                    write_with_length(out, |out| {
                        self.write_binary_range(range, &target, out, depth)
                            .map(|()| true)
                    })?;
                }
                Ok(())
            }
            (None | Some(TypeKind::Scalar(_)), _) => Err(ProgrammingError::new_err(match oid {
                UNTYPED => format!(
                    "cannot send a value of class '{}' in binary format without its type: call set_types()",
                    value.get_type().name()?
                ),
                _ => format!(
                    "cannot find a binary dumper for {}",
                    self.describe_type(oid)
                ),
            })),
            _ => Err(self.build_type_error(value, oid)),
        }
    }

    fn write_scalar(
        &self,
        value: &Value<'py>,
        kind: Option<ValueKind>,
        oid: u32,
        scalar: Scalar,
        out: &mut Vec<u8>,
    ) -> PyResult<()> {
        let py = self.py;
        let get_text = |kind| -> PyResult<_> {
            let mut text = Vec::with_capacity(48);
            self.write_value(value, kind, &mut text, 0)?;
            Ok(String::from_utf8(text)?)
        };
        match (scalar, kind) {
            (Scalar::Text, Some(ValueKind::Enum)) => {
                self.write_string(value.getattr(intern!(py, "name"))?.cast()?, out)?
            }
            (Scalar::Bool, Some(ValueKind::Bool | ValueKind::Int(_))) => {
                out.push(value.is_truthy()?.into())
            }
            (
                Scalar::Numeric,
                Some(kind @ (ValueKind::Int(_) | ValueKind::Float(_) | ValueKind::Decimal)),
            ) => {
                binary::encode_numeric(&get_text(kind)?, out)
                    .ok_or_else(|| self.build_range_error(oid))?;
            }
            (Scalar::Bytea, Some(ValueKind::BytesWrapper)) => {
                out.extend_from_slice(to_bytes(&value.getattr(intern!(py, "obj"))?)?.as_bytes());
            }
            (Scalar::Bytea, _) => out.extend_from_slice(to_bytes(value)?.as_bytes()),
            (Scalar::Uuid, Some(ValueKind::Uuid)) => out.extend(
                value
                    .getattr(intern!(py, "int"))?
                    .extract::<u128>()?
                    .to_be_bytes(),
            ),
            (Scalar::Inet | Scalar::Cidr, Some(kind @ (ValueKind::Inet | ValueKind::Cidr))) => {
                binary::encode_inet(&get_text(kind)?, scalar == Scalar::Cidr, out)
                    .ok_or_else(|| self.build_range_error(oid))?;
            }
            (Scalar::Json, _) if kind != Some(ValueKind::Typed) => {
                let mut text = Vec::new();
                self.write_json(value, &mut text)?;
                out.extend((oid == oid::JSONB).then_some(binary::JSONB_VERSION));
                out.extend_from_slice(&self.settings.encode(py, &text)?);
            }
            (Scalar::Hstore, _) => {
                let items = list_hstore_items(value)?;
                out.extend((items.len() as u32 / 2).to_be_bytes());
                for item in items {
                    write_with_length(out, |out| {
                        item.map_or(Ok(false), |item| {
                            self.write_string(&item, out).map(|()| true)
                        })
                    })?;
                }
            }
            (Scalar::Date, Some(ValueKind::Date | ValueKind::DateTime)) => {
                out.extend((extract_date(value.cast::<PyDate>()?).to_days() as i32).to_be_bytes());
            }
            (Scalar::Time | Scalar::TimeTz, Some(ValueKind::Time)) => {
                let time = value.cast::<PyTime>()?;
                let offset = self.check_offset(get_time_offset(time)?, oid)?;
                out.extend(extract_time(time).to_micros().to_be_bytes());
                out.extend(offset.into_iter().flat_map(|east| (-east).to_be_bytes()));
            }
            (Scalar::Timestamp | Scalar::TimestampTz, Some(ValueKind::DateTime)) => {
                let datetime = value.cast::<PyDateTime>()?;
                let offset =
                    self.check_offset(get_utc_offset(value, datetime.get_tzinfo())?, oid)?;
                let micros = extract_date(datetime).to_days() * MICROS_PER_DAY
                    + extract_time(datetime).to_micros();
                out.extend(
                    (micros - i64::from(offset.unwrap_or(0)) * MICROS_PER_SECOND).to_be_bytes(),
                );
            }
            (Scalar::Interval, Some(ValueKind::Delta)) => {
                let delta = value.cast::<PyDelta>()?;
                let micros = i64::from(delta.get_seconds()) * MICROS_PER_SECOND
                    + i64::from(delta.get_microseconds());
                out.extend(micros.to_be_bytes());
                out.extend([delta.get_days(), 0].into_iter().flat_map(i32::to_be_bytes));
            }
            _ => return Err(self.build_type_error(value, oid)),
        }
        Ok(())
    }

    /// The binary format cannot leave the conversion between time zones to the server.
    fn check_offset(&self, offset: Option<i32>, oid: u32) -> PyResult<Option<i32>> {
        if offset.is_some() == matches!(oid, oid::TIMETZ | oid::TIMESTAMPTZ) {
            return Ok(offset);
        }
        Err(PyTypeError::new_err(format!(
            "cannot send a value {} a time zone as {} in binary format",
            offset.map_or("without", |_| "with"),
            self.describe_type(oid)
        )))
    }

    #[inline]
    fn write_string(&self, text: &Bound<'py, PyString>, out: &mut Vec<u8>) -> PyResult<()> {
        out.extend_from_slice(&self.settings.encode(self.py, text.to_str()?.as_bytes())?);
        Ok(())
    }

    fn write_elements(
        &self,
        list: &Value<'py>,
        lengths: &[usize],
        target: &Target,
        out: &mut Vec<u8>,
        depth: usize,
    ) -> PyResult<()> {
        let (&length, inner_lengths) = lengths.split_first().unwrap_or((&0, &[]));
        // A copy, because a dumper could change the list's length.
        let items = list.cast::<PyList>().map(|list| list.to_tuple());
        let items = items
            .ok()
            .filter(|items| items.len() == length)
            .ok_or_else(build_dimensions_error)?;
        items
            .as_slice()
            .iter()
            .try_for_each(|item| match inner_lengths {
                [] if item.is_instance_of::<PyList>() => Err(build_dimensions_error()),
                [] => self
                    .write_binary_field(item, target, out, depth + 1)
                    .map(drop),
                _ => self.write_elements(item, inner_lengths, target, out, depth + 1),
            })
    }

    fn write_binary_range(
        &self,
        range: &Value<'py>,
        target: &Target,
        out: &mut Vec<u8>,
        depth: usize,
    ) -> PyResult<()> {
        let Some((brackets, bounds)) = extract_range(range)? else {
            out.push(binary::RANGE_EMPTY);
            return Ok(());
        };
        let flags_index = out.len();
        out.push(0);
        let flags = [
            (binary::RANGE_LOWER_INCLUSIVE, binary::RANGE_LOWER_INFINITE),
            (binary::RANGE_UPPER_INCLUSIVE, binary::RANGE_UPPER_INFINITE),
        ];
        for ((bound, bracket), (inclusive, infinite)) in bounds.iter().zip(brackets).zip(flags) {
            let start = out.len();
            if !self.write_binary_field(bound, target, out, depth + 1)? {
                out.truncate(start);
                out[flags_index] |= infinite;
            } else if matches!(bracket, b'[' | b']') {
                out[flags_index] |= inclusive;
            }
        }
        Ok(())
    }

    /// Appends a composite value with fields of the types `oids`.
    pub fn write_binary_record(
        &self,
        fields: &[Value<'py>],
        oids: &[u32],
        out: &mut Vec<u8>,
    ) -> PyResult<()> {
        super::load::check_field_count(oids.len(), fields.len())?;
        out.extend((oids.len() as u32).to_be_bytes());
        for (field, &oid) in fields.iter().zip(oids) {
            out.extend(oid.to_be_bytes());
            self.write_binary_field(field, &self.find_target(oid, true)?, out, 1)?;
        }
        Ok(())
    }

    fn describe_type(&self, oid: u32) -> String {
        let name = self.conversions.find_sql_name(self.py, oid).ok().flatten();
        name.unwrap_or_else(|| format!("the type with OID {oid}"))
    }

    #[cold]
    fn build_range_error(&self, oid: u32) -> PyErr {
        DataError::new_err(format!(
            "the value is out of range for {}",
            self.describe_type(oid)
        ))
    }

    #[cold]
    pub(super) fn build_type_error(&self, value: &Value<'py>, oid: u32) -> PyErr {
        let class = value
            .get_type()
            .name()
            .map(|name| name.to_string())
            .unwrap_or_default();
        PyTypeError::new_err(format!(
            "cannot send a value of class '{class}' as {}",
            self.describe_type(oid)
        ))
    }
}

/// Prefixes what `write` appends with its length. If `write` returns false, the value is NULL.
#[inline]
fn write_with_length(
    out: &mut Vec<u8>,
    write: impl FnOnce(&mut Vec<u8>) -> PyResult<bool>,
) -> PyResult<bool> {
    out.extend((-1_i32).to_be_bytes());
    let start = out.len();
    let is_present = write(out)?;
    if is_present {
        let length = i32::try_from(out.len() - start)
            .map_err(|_| DataError::new_err("a value exceeds PostgreSQL's limit of 1 GB"))?;
        out[start - 4..start].copy_from_slice(&length.to_be_bytes());
    }
    Ok(is_present)
}

fn write_custom<'py>(
    dumper: &CustomDumper<'py>,
    value: &Value<'py>,
    out: &mut Vec<u8>,
) -> PyResult<bool> {
    dumper.check_format(true)?;
    Ok(dumper
        .dump(value)?
        .map(|data| out.extend_from_slice(data.as_bytes()))
        .is_some())
}

/// Fails where the server's `float4` input would: on overflow, and on underflow to zero.
fn narrow_float(number: f64) -> PyResult<f32> {
    let narrowed = number as f32;
    match narrowed.is_infinite() == number.is_infinite() && (narrowed == 0.0) == (number == 0.0) {
        true => Ok(narrowed),
        false => Err(PyOverflowError::new_err(())),
    }
}

/// The lengths of a list, of its first item, and so on. An empty list has no dimensions.
fn measure_dimensions(list: &Value<'_>) -> PyResult<Vec<usize>> {
    let (mut lengths, mut current) = (Vec::new(), list.clone());
    while let Ok(list) = current.cast::<PyList>() {
        check_depth(lengths.len())?;
        lengths.push(list.len());
        let Ok(first) = list.get_item(0) else { break };
        current = first;
    }
    Ok(if lengths == [0] { Vec::new() } else { lengths })
}

fn build_dimensions_error() -> PyErr {
    DataError::new_err("cannot send nested lists of different lengths or depths as an array")
}
