//! Writes Python values in text format.

use super::*;

impl<'py> Dumper<'_, 'py> {
    /// Appends `value` in its type's text format, in UTF-8, and returns the type's OID. `None` is
    /// NULL.
    pub fn write_text(&self, value: &Value<'py>, out: &mut Vec<u8>) -> PyResult<Option<u32>> {
        self.write_text_as(value, &Target::ByClass(UNTYPED), out, 0)
    }

    /// As `write_text`, for a column or an element whose type may be known.
    #[inline]
    pub(in crate::values) fn write_text_as(
        &self,
        value: &Value<'py>,
        target: &Target,
        out: &mut Vec<u8>,
        depth: usize,
    ) -> PyResult<Option<u32>> {
        match target {
            Target::ByClass(_) => match self.conversions.classify(value, Format::Text)? {
                (_, ValueKind::Null) => Ok(None),
                (value, ValueKind::Custom) => self.write_custom_text(
                    &self.get_custom_dumper(&value, Format::Text)?,
                    &value,
                    out,
                ),
                (value, kind) => self.write_value(&value, kind, out, depth).map(Some),
            },
            _ if value.is_none() => Ok(None),
            Target::Type(oid) => match self.conversions.convert(value)?.as_ref().unwrap_or(value) {
                value if value.is_none() => Ok(None),
                value => self
                    .write_builtin_text(value, *oid, out, depth)
                    .map(|()| Some(*oid)),
            },
            Target::Dumper(dumper) => {
                self.write_custom_text(&CustomDumper(dumper.bind(self.py).clone()), value, out)
            }
        }
    }

    pub(super) fn write_custom_text(
        &self,
        dumper: &CustomDumper<'py>,
        value: &Value<'py>,
        out: &mut Vec<u8>,
    ) -> PyResult<Option<u32>> {
        dumper.check_format(false)?;
        let Some(text) = dumper.dump(value)? else {
            return Ok(None);
        };
        out.extend_from_slice(&self.settings.decode(self.py, text.as_bytes())?);
        dumper.get_oid().map(Some)
    }

    /// Appends `value` as text of type `oid`. The user's conversions apply only to its elements.
    pub fn write_builtin_text(
        &self,
        value: &Value<'py>,
        oid: u32,
        out: &mut Vec<u8>,
        depth: usize,
    ) -> PyResult<()> {
        let kind = self.conversions.find_builtin_kind(value)?;
        match (self.find_type_kind(oid)?, kind) {
            (_, Some(ValueKind::Typed)) => self
                .write_value(value, ValueKind::Typed, out, depth)
                .map(drop),
            (Some(TypeKind::Scalar(Scalar::Json)), _) => self.write_json(value, out),
            (Some(TypeKind::Scalar(Scalar::Hstore)), _) => self.write_hstore(value, out),
            (Some(TypeKind::Array { element, .. }), Some(ValueKind::List)) => {
                let target = self.find_target(element, false)?;
                self.write_list(value, &target, out, depth).map(drop)
            }
            (_, Some(kind)) => self.write_value(value, kind, out, depth).map(drop),
            (Some(TypeKind::Scalar(Scalar::Int | Scalar::Float | Scalar::Numeric)), None) => {
                write_str(value, oid, out).map(drop)
            }
            (_, None) => Err(self.build_type_error(value, oid)),
        }
    }

    pub(in crate::values) fn find_type_kind(&self, oid: u32) -> PyResult<Option<TypeKind>> {
        self.conversions
            .find_type_kind(self.py, oid, &TypeCatalog::default())
    }

    pub(in crate::values) fn write_value(
        &self,
        value: &Value<'py>,
        kind: ValueKind,
        out: &mut Vec<u8>,
        depth: usize,
    ) -> PyResult<u32> {
        let py = self.py;
        check_depth(depth)?;
        match kind {
            // Callers handle both, as either can be NULL.
            ValueKind::Null | ValueKind::Custom => Ok(UNTYPED),
            ValueKind::Bool => {
                out.push(if value.is_truthy()? { b't' } else { b'f' });
                Ok(oid::BOOL)
            }
            ValueKind::Int(declared) => {
                let int64 = value.extract::<i64>().ok();
                if let Some(number) = int64 {
                    append(out, number);
                } else {
                    // `str` refuses integers of more than 4,300 digits.
                    let number = value.call_method0(intern!(py, "__index__"))?;
                    write_str(
                        &imported!(py, "decimal", "Decimal")?.call1((number,))?,
                        declared,
                        out,
                    )?;
                }
                Ok(get_integer_oid(declared, int64))
            }
            ValueKind::Float(declared) => {
                write_float(value.extract()?, declared, out);
                Ok(declared)
            }
            ValueKind::Decimal => {
                let text = imported!(py, "decimal", "Decimal")?
                    .call_method1(intern!(py, "__str__"), (value,))?;
                let text = text.cast::<PyString>()?.to_str()?;
                // PostgreSQL's NaN has no sign, signal or payload.
                append(out, if text.contains("NaN") { "NaN" } else { text });
                Ok(oid::NUMERIC)
            }
            ValueKind::Str => {
                out.extend_from_slice(value.cast::<PyString>()?.to_str()?.as_bytes());
                Ok(UNTYPED)
            }
            ValueKind::Bytes => {
                scalar::write_bytea(to_bytes(value)?.as_bytes(), out);
                Ok(oid::BYTEA)
            }
            ValueKind::BytesWrapper => self.write_value(
                &value.getattr(intern!(py, "obj"))?,
                ValueKind::Bytes,
                out,
                depth,
            ),
            ValueKind::Uuid => {
                let number: u128 = value.getattr(intern!(py, "int"))?.extract()?;
                append(out, format_args!("{number:032x}"));
                Ok(oid::UUID)
            }
            ValueKind::Date => {
                temporal::write_date(extract_date(value.cast::<PyDate>()?), out);
                Ok(oid::DATE)
            }
            ValueKind::Time => {
                let time = value.cast::<PyTime>()?;
                let offset = get_time_offset(time)?;
                temporal::write_time(extract_time(time), offset, out);
                Ok(offset.map_or(oid::TIME, |_| oid::TIMETZ))
            }
            ValueKind::DateTime => {
                let datetime = value.cast::<PyDateTime>()?;
                let offset = get_utc_offset(value, datetime.get_tzinfo())?;
                temporal::write_date(extract_date(datetime), out);
                out.push(b' ');
                temporal::write_time(extract_time(datetime), offset, out);
                Ok(offset.map_or(oid::TIMESTAMP, |_| oid::TIMESTAMPTZ))
            }
            ValueKind::Delta => {
                let delta = value.cast::<PyDelta>()?;
                let (days, seconds, micros) = (
                    delta.get_days(),
                    delta.get_seconds(),
                    delta.get_microseconds(),
                );
                // With a sign on each field, it parses identically under every IntervalStyle.
                append(
                    out,
                    format_args!("{days} days +{seconds}.{micros:06} seconds"),
                );
                Ok(oid::INTERVAL)
            }
            ValueKind::Inet => write_str(value, oid::INET, out),
            ValueKind::Cidr => write_str(value, oid::CIDR, out),
            ValueKind::Enum => write_str(&value.getattr(intern!(py, "name"))?, UNTYPED, out),
            ValueKind::Typed => {
                let typed = value.cast::<Typed>()?.get();
                out.extend_from_slice(&typed.text);
                Ok(typed.oid)
            }
            ValueKind::Dict => self.write_json(value, out).map(|()| UNTYPED),
            ValueKind::Json(declared) => self.write_json(value, out).map(|()| declared),
            ValueKind::List => self.write_list(value, &Target::ByClass(UNTYPED), out, depth),
            ValueKind::Tuple => self.write_record(value, out, depth).map(|()| UNTYPED),
            ValueKind::Range(_) => {
                let bound = self.write_range(value, out, depth)?;
                self.get_range_oid(value, kind, bound)
            }
            ValueKind::Multirange(_) => {
                let mut bound = None;
                write_separated(value, *b"{,}", out, |range, out| {
                    bound = bound.or(self.write_range(range, out, depth)?);
                    Ok(())
                })?;
                self.get_range_oid(value, kind, bound)
            }
        }
    }

    /// Appends a `Json` wrapper's content, or any other value, as JSON in UTF-8.
    pub(in crate::values) fn write_json(
        &self,
        value: &Value<'py>,
        out: &mut Vec<u8>,
    ) -> PyResult<()> {
        let py = self.py;
        let (value, dumps) = match self.conversions.find_builtin_kind(value)? {
            Some(ValueKind::Json(_)) => (
                value.getattr(intern!(py, "obj"))?,
                value
                    .getattr(intern!(py, "dumps"))?
                    .extract::<Option<Value<'py>>>()?,
            ),
            _ => (value.clone(), None),
        };
        let text = match dumps.or_else(|| self.conversions.find_json_dumps(py)) {
            Some(dumps) => dumps.call1((value,))?,
            None => imported!(py, "json", "dumps")?.call1((value,))?,
        };
        match text.cast::<PyString>() {
            Ok(text) => out.extend_from_slice(text.to_str()?.as_bytes()),
            Err(_) => out.extend_from_slice(to_bytes(&text)?.as_bytes()),
        }
        Ok(())
    }

    pub(super) fn write_hstore(&self, mapping: &Value<'py>, out: &mut Vec<u8>) -> PyResult<()> {
        for (index, item) in list_hstore_items(mapping)?.into_iter().enumerate() {
            let separator = if index % 2 == 1 { "=>" } else { "," };
            append(out, if index > 0 { separator } else { "" });
            let Some(item) = item else {
                append(out, "NULL");
                continue;
            };
            let start = out.len();
            append(out, item.to_str()?);
            nested::quote_item(out, start, b"=>");
        }
        Ok(())
    }

    /// Returns the array's type.
    pub(super) fn write_list(
        &self,
        list: &Value<'py>,
        target: &Target,
        out: &mut Vec<u8>,
        depth: usize,
    ) -> PyResult<u32> {
        let start = out.len();
        let Some(element @ 1..) = self.write_array(list, target, b',', out, depth)? else {
            return Ok(UNTYPED);
        };
        // The delimiter depends on the element type, which is known only now.
        let (oid, delimiter) = self.conversions.find_array_type(self.py, element)?;
        if delimiter != b',' {
            out.truncate(start);
            self.write_array(list, target, delimiter, out, depth)?;
        }
        Ok(oid)
    }

    /// Returns the element type, or `None` if all elements are NULL.
    pub(super) fn write_array(
        &self,
        list: &Value<'py>,
        target: &Target,
        delimiter: u8,
        out: &mut Vec<u8>,
        depth: usize,
    ) -> PyResult<Option<u32>> {
        check_depth(depth)?;
        let (mut element, punctuation) = (None, [b'{', delimiter, b'}']);
        write_separated(list, punctuation, out, |original, out| {
            let item = original;
            let start = out.len();
            let (item, kind) = match target {
                Target::ByClass(_) => self.conversions.classify(item, Format::Text)?,
                _ if item.is_instance_of::<PyList>() => (item.clone(), ValueKind::List),
                _ => (item.clone(), ValueKind::Custom),
            };
            let found = match kind {
                ValueKind::Null => None,
                ValueKind::List => self.write_array(&item, target, delimiter, out, depth + 1)?,
                ValueKind::Custom => self.write_text_as(&item, target, out, depth + 1)?,
                _ => Some(self.write_value(&item, kind, out, depth + 1)?),
            };
            match (kind, found) {
                (ValueKind::List | ValueKind::Int(_), _) => {}
                (_, None) => append(out, "NULL"),
                _ => nested::quote_item(out, start, &punctuation),
            }
            element = merge_types(element, self.omit_untyped_range(original, found)?)?;
            Ok(())
        })?;
        Ok(element)
    }

    /// An untyped range, such as an empty one, takes the type of the list's other items, as NULL does.
    #[inline]
    pub(in crate::values) fn omit_untyped_range(
        &self,
        item: &Value<'py>,
        oid: Option<u32>,
    ) -> PyResult<Option<u32>> {
        let is_omitted = oid == Some(UNTYPED)
            && matches!(
                self.conversions.find_builtin_kind(item)?,
                Some(ValueKind::Range(_) | ValueKind::Multirange(_))
            );
        Ok(oid.filter(|_| !is_omitted))
    }

    pub fn write_record(
        &self,
        fields: &Value<'py>,
        out: &mut Vec<u8>,
        depth: usize,
    ) -> PyResult<()> {
        write_separated(fields, *b"(,)", out, |field, out| {
            self.write_quoted(field, out, depth).map(drop)
        })
    }

    /// Writes a field of a record or a bound of a range, where NULL is written as nothing.
    pub(super) fn write_quoted(
        &self,
        value: &Value<'py>,
        out: &mut Vec<u8>,
        depth: usize,
    ) -> PyResult<Option<u32>> {
        let start = out.len();
        let oid = self.write_text_as(value, &Target::ByClass(UNTYPED), out, depth + 1)?;
        if oid.is_some() {
            nested::quote_item(out, start, b"()[]");
        }
        Ok(oid)
    }

    /// Returns the bound type, or `None` if the range has no bound.
    pub(super) fn write_range(
        &self,
        range: &Value<'py>,
        out: &mut Vec<u8>,
        depth: usize,
    ) -> PyResult<Option<u32>> {
        let Some(([opening, closing], [lower, upper])) = extract_range(range)? else {
            append(out, "empty");
            return Ok(None);
        };
        out.push(opening);
        let lower = self.write_quoted(&lower, out, depth)?;
        out.push(b',');
        let upper = self.write_quoted(&upper, out, depth)?;
        out.push(closing);
        Ok(lower.or(upper))
    }

    pub(super) fn has_plain_integer_bound(
        &self,
        value: &Value<'py>,
        is_multirange: bool,
    ) -> PyResult<bool> {
        let ranges = match is_multirange {
            true => value.try_iter()?.collect::<PyResult<_>>()?,
            false => vec![value.clone()],
        };
        for range in ranges {
            for bound in extract_range(&range)?
                .into_iter()
                .flat_map(|(_, bounds)| bounds)
            {
                if !matches!(
                    self.conversions.find_builtin_kind(&bound)?,
                    Some(ValueKind::Null | ValueKind::Int(1..))
                ) {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }

    /// The type of a range or multirange with bounds of type `bound`.
    pub(in crate::values) fn get_range_oid(
        &self,
        value: &Value<'py>,
        kind: ValueKind,
        bound: Option<u32>,
    ) -> PyResult<u32> {
        let is_multirange = matches!(kind, ValueKind::Multirange(_));
        match (kind, bound) {
            (ValueKind::Range(declared @ 1..) | ValueKind::Multirange(declared @ 1..), _) => {
                Ok(declared)
            }
            // Ranges of `int` are sent untyped, as there is no cast from `int4range` to `int8range`.
            (_, Some(oid::INT4 | oid::INT8))
                if self.has_plain_integer_bound(value, is_multirange)? =>
            {
                Ok(UNTYPED)
            }
            (_, None) => Ok(UNTYPED),
            (_, Some(UNTYPED)) => {
                self.conversions
                    .find_range_type(self.py, oid::TEXT, is_multirange)
            }
            (_, Some(bound)) => self
                .conversions
                .find_range_type(self.py, bound, is_multirange),
        }
    }
}
