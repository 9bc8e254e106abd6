//! Formats and parses the rows of a COPY, in text or binary format.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyString, PyTuple};
use rpool_core::types::binary::{COPY_HEADER, COPY_TRAILER, Reader};
use rpool_core::types::oid::UNTYPED;
use rpool_core::types::{TypeCatalog, scalar};

use super::Context;
use super::conversions::to_bytes;
use super::dump::Dumper;
use super::dump_binary::Target;
use super::load::{Decoder, DecoderScope};
use super::load_binary::require;
use crate::cpython;
use crate::errors::{DataError, ProgrammingError};

/// The number of bytes buffered before they are sent to the server or returned to the caller.
pub const BLOCK_SIZE: usize = 64 << 10;

/// What the caller has written so far. Raw binary data includes its own header and trailer.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Content {
    #[default]
    Empty,
    Rows,
    RawData,
}

#[derive(Default)]
pub struct RowWriter {
    pub buffer: Vec<u8>,
    binary: bool,
    content: Content,
    targets: Option<Vec<Target>>,
}

impl RowWriter {
    pub fn new(binary: bool) -> Self {
        Self {
            binary,
            ..Self::default()
        }
    }

    pub fn set_types(
        &mut self,
        py: Python<'_>,
        context: &Context,
        types: &[(u32, String)],
    ) -> PyResult<()> {
        let dumper = context.create_dumper(py);
        let targets = types
            .iter()
            .map(|(oid, _)| dumper.find_target(*oid, self.binary));
        self.targets = Some(targets.collect::<PyResult<_>>()?);
        Ok(())
    }

    pub fn write_data(&mut self, context: &Context, data: &Bound<'_, PyAny>) -> PyResult<()> {
        match data.cast::<PyString>() {
            Ok(_) if self.binary => {
                return Err(PyTypeError::new_err("a binary COPY takes bytes, not str"));
            }
            Ok(text) => self.buffer.extend_from_slice(
                &context
                    .settings
                    .encode(data.py(), text.to_str()?.as_bytes())?,
            ),
            Err(_) => self.buffer.extend_from_slice(to_bytes(data)?.as_bytes()),
        }
        if self.content == Content::Empty {
            self.content = Content::RawData;
        }
        Ok(())
    }

    /// Writes nothing if a value cannot be serialized.
    pub fn write_row(&mut self, context: &Context, row: &Bound<'_, PyAny>) -> PyResult<()> {
        let collected;
        let values = match row.cast_exact::<PyTuple>() {
            Ok(tuple) => tuple.as_slice(),
            Err(_) => {
                collected = row.try_iter()?.collect::<PyResult<Vec<_>>>()?;
                &collected
            }
        };
        if let Some(targets) = self
            .targets
            .as_ref()
            .filter(|targets| targets.len() != values.len())
        {
            return Err(DataError::new_err(describe_count_mismatch(
                targets.len(),
                values.len(),
            )));
        }
        let (start, dumper) = (self.buffer.len(), context.create_dumper(row.py()));
        let written = match self.binary {
            true => self.write_binary_row(&dumper, values),
            false => self.write_text_row(&dumper, values),
        };
        written.inspect_err(|_| self.buffer.truncate(start))?;
        self.content = Content::Rows;
        Ok(())
    }

    fn write_text_row<'py>(
        &mut self,
        dumper: &Dumper<'_, 'py>,
        values: &[Bound<'py, PyAny>],
    ) -> PyResult<()> {
        let out = &mut self.buffer;
        let line_start = out.len();
        for (index, value) in values.iter().enumerate() {
            if index > 0 {
                out.push(b'\t');
            }
            let start = out.len();
            match dumper.write_text_as(value, get_target(&self.targets, index), out, 0)? {
                Some(_) => scalar::escape_copy_field(out, start),
                None => out.extend_from_slice(b"\\N"),
            }
        }
        out.push(b'\n');
        if !dumper.settings.utf8 {
            let text = out.split_off(line_start);
            out.extend_from_slice(&dumper.settings.encode(dumper.py, &text)?);
        }
        Ok(())
    }

    fn write_binary_row<'py>(
        &mut self,
        dumper: &Dumper<'_, 'py>,
        values: &[Bound<'py, PyAny>],
    ) -> PyResult<()> {
        if self.content == Content::Empty {
            self.buffer.extend_from_slice(COPY_HEADER);
        }
        self.buffer
            .extend(i16::try_from(values.len())?.to_be_bytes());
        for (index, value) in values.iter().enumerate() {
            dumper.write_binary_field(
                value,
                get_target(&self.targets, index),
                &mut self.buffer,
                0,
            )?;
        }
        Ok(())
    }

    /// Completes the binary format. A second call does nothing.
    pub fn finish(&mut self) {
        let content = std::mem::replace(&mut self.content, Content::RawData);
        if self.binary && content == Content::Empty {
            self.buffer.extend_from_slice(COPY_HEADER);
        }
        if self.binary && content != Content::RawData {
            self.buffer.extend_from_slice(COPY_TRAILER);
        }
    }
}

fn get_target(targets: &Option<Vec<Target>>, index: usize) -> &Target {
    static UNTYPED_TARGET: Target = Target::ByClass(UNTYPED);
    targets
        .as_ref()
        .map_or(&UNTYPED_TARGET, |targets| &targets[index])
}

pub struct RowParser {
    binary: bool,
    decoders: Vec<Decoder>,
}

impl RowParser {
    /// `types` are the columns' OIDs and names. A column of type `UNTYPED` is `str` or `bytes`.
    pub fn new(
        py: Python<'_>,
        context: &Context,
        types: &[(u32, String)],
        binary: bool,
    ) -> PyResult<Self> {
        let (loader, catalog) = (context.create_loader(py), TypeCatalog::default());
        let build = |(oid, name): &(u32, String)| {
            loader.build_named_decoder(*oid, name, DecoderScope::new(&catalog, binary))
        };
        Ok(Self {
            binary,
            decoders: types.iter().map(build).collect::<PyResult<_>>()?,
        })
    }

    /// The row in one CopyData message as a tuple, or `None` for the binary format's trailer.
    pub fn parse_row<'py>(
        &self,
        py: Python<'py>,
        context: &Context,
        message: &[u8],
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        let (loader, decoders) = (context.create_loader(py), &self.decoders);
        if self.binary {
            let mut reader = Reader(message);
            require(reader.skip_copy_header())?;
            if reader.0 == COPY_TRAILER {
                return Ok(None);
            }
            self.check_count(require(reader.read_u16())?.into())?;
            let values = decoders
                .iter()
                .map(|decoder| loader.load_next_field(decoder, &mut reader));
            return cpython::build_tuple(py, decoders.len(), values).map(Some);
        }
        let line = loader.settings.decode(py, message)?;
        if !(decoders.is_empty() && *line == *b"\n") {
            self.check_count(memchr::memchr_iter(b'\t', &line).count() + 1)?;
        }
        let fields = decoders.iter().zip(scalar::split_copy_fields(&line));
        let values = fields.map(|(decoder, field)| loader.load_item(decoder, field));
        cpython::build_tuple(py, decoders.len(), values).map(Some)
    }

    fn check_count(&self, value_count: usize) -> PyResult<()> {
        match self.decoders.len() == value_count {
            true => Ok(()),
            false => Err(ProgrammingError::new_err(describe_count_mismatch(
                self.decoders.len(),
                value_count,
            ))),
        }
    }
}

fn describe_count_mismatch(expected: usize, actual: usize) -> String {
    format!("expected {expected} values in row, got {actual}")
}
