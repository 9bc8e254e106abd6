//! Writes Python values as SQL literals.

use super::*;

impl<'py> Dumper<'_, 'py> {
    /// Appends `value` as an SQL literal, in UTF-8.
    pub fn write_literal(&self, value: &Value<'py>, out: &mut Vec<u8>) -> PyResult<()> {
        let (value, kind) = self.conversions.classify(value, Format::Text)?;
        let keyword: &[u8] = match kind {
            ValueKind::Null => b"NULL",
            ValueKind::Bool if value.is_truthy()? => b"true",
            ValueKind::Bool => b"false",
            ValueKind::Custom => return self.write_custom_literal(&value, out),
            _ => return self.write_typed_literal(&value, kind, out),
        };
        out.extend_from_slice(keyword);
        Ok(())
    }

    pub(super) fn write_custom_literal(
        &self,
        value: &Value<'py>,
        out: &mut Vec<u8>,
    ) -> PyResult<()> {
        let dumper = self.get_custom_dumper(value, Format::Text)?;
        dumper.check_format(false)?;
        let literal = to_bytes(&dumper.0.call_method1(intern!(self.py, "quote"), (value,))?)?;
        out.extend_from_slice(&self.settings.decode(self.py, literal.as_bytes())?);
        match literal.as_bytes().ends_with(b"'") {
            true => self.write_cast(dumper.get_oid()?, out),
            false => Ok(()),
        }
    }

    pub(super) fn write_typed_literal(
        &self,
        value: &Value<'py>,
        kind: ValueKind,
        out: &mut Vec<u8>,
    ) -> PyResult<()> {
        let start = out.len();
        let oid = self.write_value(value, kind, out, 0)?;
        let text = &out[start..];
        let is_numeric_byte = |byte: &u8| b"0123456789.eE+-".contains(byte);
        if matches!(
            kind,
            ValueKind::Int(_) | ValueKind::Float(_) | ValueKind::Decimal
        ) && text.iter().all(is_numeric_byte)
        {
            // After a minus in the SQL, the sign would start a comment.
            if text.starts_with(b"-") {
                out.insert(start, b' ');
            }
            return Ok(());
        }
        // An E'' string reads the same under either setting. Only bytea is known to be safe without.
        quote_text(
            out,
            start,
            kind == ValueKind::Bytes && self.settings.standard_strings,
        )?;
        let typed = value.cast::<Typed>().ok();
        match typed.and_then(|typed| typed.get().cast.as_deref()) {
            Some(name) => append(out, format_args!("::{name}")),
            None => self.write_cast(oid, out)?,
        }
        Ok(())
    }

    pub(super) fn write_cast(&self, oid: u32, out: &mut Vec<u8>) -> PyResult<()> {
        if !matches!(oid, UNTYPED | oid::TEXT)
            && let Some(name) = self.conversions.find_sql_name(self.py, oid)?
        {
            append(out, format_args!("::{name}"));
        }
        Ok(())
    }
}
