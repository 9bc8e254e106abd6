//! rpool's conversions as Python objects, for the dumper and loader classes and for COPY writers.

use std::sync::{Mutex, MutexGuard};

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use rpool_core::types::TypeCatalog;

use crate::connection::BaseConnection;
use crate::errors::ProgrammingError;
use crate::values::conversions::{Conversions, to_bytes};
use crate::values::copy_rows::{BLOCK_SIZE, RowWriter};
use crate::values::dump::quote_text;
use crate::values::load::{Decoder, DecoderScope};
use crate::values::settings::Settings;
use crate::values::{Context, Format};

pub fn build_context(
    conversions: Py<Conversions>,
    connection: Option<Py<BaseConnection>>,
) -> Context {
    let settings = connection
        .as_ref()
        .map_or_else(Settings::standard, |connection| connection.get().settings());
    Context::new(conversions, settings, connection.map(Py::into_any))
}

/// Converts values under a connection's current settings. Its text is in the client encoding.
#[pyclass(frozen, module = "rpool._rpool")]
pub struct Codec {
    context: Context,
    binary: bool,
}

#[pymethods]
impl Codec {
    #[new]
    fn new(
        conversions: Py<Conversions>,
        connection: Option<Py<BaseConnection>>,
        binary: bool,
    ) -> Self {
        Self {
            context: build_context(conversions, connection),
            binary,
        }
    }

    /// Python's name for the client encoding.
    #[getter]
    fn encoding(&self, py: Python<'_>) -> PyResult<String> {
        Ok(self.context.settings.get_codec(py)?.to_string())
    }

    fn infer_oid(&self, value: &Bound<'_, PyAny>) -> PyResult<u32> {
        self.context
            .create_dumper(value.py())
            .infer_builtin_oid(value, Format::from_binary(self.binary))
    }

    /// Serializes `value` as type `oid`. The user's conversions apply only to its elements.
    fn dump<'py>(&self, value: &Bound<'py, PyAny>, oid: u32) -> PyResult<Bound<'py, PyBytes>> {
        let (dumper, mut data) = (self.context.create_dumper(value.py()), Vec::new());
        match self.binary {
            true => dumper.write_builtin_binary(value, oid, &mut data)?,
            false => dumper.write_builtin_text(value, oid, &mut data, 0)?,
        }
        self.encode(value.py(), &data)
    }

    /// Serializes a composite value with fields of the types `oids`.
    fn dump_record<'py>(
        &self,
        fields: &Bound<'py, PyAny>,
        oids: Vec<u32>,
    ) -> PyResult<Bound<'py, PyBytes>> {
        let (dumper, mut data) = (self.context.create_dumper(fields.py()), Vec::new());
        match self.binary {
            true => dumper.write_binary_record(
                &fields.try_iter()?.collect::<PyResult<Vec<_>>>()?,
                &oids,
                &mut data,
            )?,
            false => dumper.write_record(fields, &mut data, 0)?,
        }
        self.encode(fields.py(), &data)
    }

    /// `text` as a string literal.
    fn quote<'py>(&self, text: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyBytes>> {
        let (py, settings) = (text.py(), &self.context.settings);
        let mut literal = settings
            .decode(py, to_bytes(text)?.as_bytes())?
            .into_owned();
        quote_text(&mut literal, 0, false)?;
        Ok(PyBytes::new(py, &settings.encode(py, &literal)?))
    }

    /// A function that reads type `oid`, or a composite type with fields of the types `field_oids`.
    /// The user's loaders apply only to elements and fields.
    #[pyo3(signature = (oid, field_oids = None))]
    fn create_decoder(
        slf: &Bound<'_, Self>,
        oid: u32,
        field_oids: Option<Vec<u32>>,
    ) -> PyResult<ValueDecoder> {
        let (loader, catalog) = (
            slf.get().context.create_loader(slf.py()),
            TypeCatalog::default(),
        );
        let scope = DecoderScope::new(&catalog, slf.get().binary);
        let decoder = match field_oids {
            Some(oids) => loader.build_composite_decoder(&oids, scope)?,
            None => loader.build_builtin_decoder(oid, scope)?,
        };
        Ok(ValueDecoder {
            codec: slf.clone().unbind(),
            decoder,
        })
    }

    fn create_copy_formatter(slf: &Bound<'_, Self>) -> CopyFormatter {
        CopyFormatter {
            codec: slf.clone().unbind(),
            writer: Mutex::new(RowWriter::new(slf.get().binary)),
        }
    }
}

impl Codec {
    /// Converts the text format from UTF-8 to the client encoding.
    fn encode<'py>(&self, py: Python<'py>, data: &[u8]) -> PyResult<Bound<'py, PyBytes>> {
        Ok(match self.binary {
            true => PyBytes::new(py, data),
            false => PyBytes::new(py, &self.context.settings.encode(py, data)?),
        })
    }
}

#[pyclass(frozen, module = "rpool._rpool")]
pub struct ValueDecoder {
    codec: Py<Codec>,
    decoder: Decoder,
}

#[pymethods]
impl ValueDecoder {
    #[pyo3(signature = (data, /))]
    fn decode<'py>(&self, data: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let loader = self.codec.get().context.create_loader(data.py());
        loader.load_field(&self.decoder, Some(to_bytes(data)?.as_bytes()))
    }
}

/// Formats COPY data for a user's writer. Each method returns the data to write, often none.
#[pyclass(frozen, module = "rpool._rpool")]
pub struct CopyFormatter {
    codec: Py<Codec>,
    writer: Mutex<RowWriter>,
}

impl CopyFormatter {
    /// Never blocks: conversions run Python code while this is held.
    fn lock_writer(&self) -> PyResult<MutexGuard<'_, RowWriter>> {
        self.writer.try_lock().map_err(|_| {
            ProgrammingError::new_err("a COPY cannot be used by two callers concurrently")
        })
    }
}

#[pymethods]
impl CopyFormatter {
    fn set_types(&self, py: Python<'_>, types: Vec<(u32, String)>) -> PyResult<()> {
        self.lock_writer()?
            .set_types(py, &self.codec.get().context, &types)
    }

    fn write(&self, buffer: &Bound<'_, PyAny>) -> PyResult<Vec<u8>> {
        let mut writer = self.lock_writer()?;
        writer.write_data(&self.codec.get().context, buffer)?;
        Ok(std::mem::take(&mut writer.buffer))
    }

    fn write_row(&self, row: &Bound<'_, PyAny>) -> PyResult<Vec<u8>> {
        let mut writer = self.lock_writer()?;
        writer.write_row(&self.codec.get().context, row)?;
        Ok(match writer.buffer.len() {
            BLOCK_SIZE.. => std::mem::take(&mut writer.buffer),
            _ => Vec::new(),
        })
    }

    fn finish(&self) -> PyResult<Vec<u8>> {
        let mut writer = self.lock_writer()?;
        writer.finish();
        Ok(std::mem::take(&mut writer.buffer))
    }
}
