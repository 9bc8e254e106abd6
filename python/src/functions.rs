//! The module's functions.

use std::ffi::OsString;
use std::sync::atomic::{AtomicBool, Ordering};

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use rpool_core::log::{self, Level};

use crate::codec::build_context;
use crate::connection::BaseConnection;
use crate::values::conversions::Conversions;
use crate::values::load::DecoderScope;
use crate::{cpython, thread_exit};
use rpool_core::types::TypeCatalog;
use rpool_core::types::oid::{self, TypeKind};

static IS_FORWARDING_LOG: AtomicBool = AtomicBool::new(true);

pub fn shut_down_at_exit() {
    extern "C" fn shut_down() {
        rpool_core::shutdown();
    }

    cpython::register_exit_handler(shut_down);
}

/// Not called at import: only the first listener is kept, and the `rpool` command sets its own.
pub fn start_forwarding_log() {
    log::set_listener(|| {
        if IS_FORWARDING_LOG.load(Ordering::Relaxed) {
            thread_exit::protect_current_thread();
            Python::try_attach(|py| {
                let flushed =
                    imported!(py, "rpool._runtime", "flush_log").and_then(|flush| flush.call0());
                if let Err(error) = flushed {
                    error.write_unraisable(py, None);
                }
            });
        }
    });
}

/// Stops the core's helper thread from calling into Python with log records.
#[pyfunction]
pub fn stop_forwarding_log() {
    IS_FORWARDING_LOG.store(false, Ordering::Relaxed);
}

/// Removes and returns the core's log records, each a `logging` level and a message.
#[pyfunction]
pub fn drain_log() -> Vec<(u8, String)> {
    let to_python_level = |level| match level {
        Level::Debug => 10,
        Level::Info => 20,
        Level::Warning => 30,
    };
    log::drain()
        .into_iter()
        .map(|record| (to_python_level(record.level), record.message))
        .collect()
}

/// Runs the `rpool` command, and returns its exit status.
#[pyfunction]
pub fn run_command(py: Python<'_>, arguments: Vec<OsString>) -> PyResult<i32> {
    #[cfg(feature = "cli")]
    return Ok(py.detach(|| rpool_cli::run(arguments)));
    #[cfg(not(feature = "cli"))]
    {
        let _ = (py, arguments);
        Err(pyo3::exceptions::PySystemExit::new_err(
            "rpool: this build does not include the command; use build/rpool",
        ))
    }
}

/// The keywords and values of a connection string or URL.
#[pyfunction]
pub fn parse_conninfo(py: Python<'_>, conninfo: &str) -> PyResult<Vec<(&'static str, String)>> {
    rpool_core::config::parse_conninfo(conninfo)
        .and_then(|pairs| {
            pairs
                .into_iter()
                .map(|pair| Ok((pair.parse_keyword()?, pair.value)))
                .collect()
        })
        .map_err(|error| crate::errors::convert_error(py, error))
}

/// The name, OID and array OID of each built-in type, and the type of its bounds or 0.
#[pyfunction]
pub fn get_builtin_types() -> Vec<(&'static str, u32, u32, u32)> {
    let get_subtype = |kind| match kind {
        TypeKind::Range(subtype) | TypeKind::Multirange(subtype) => subtype,
        _ => 0,
    };
    oid::BUILTINS
        .iter()
        .map(|builtin| {
            (
                builtin.name,
                builtin.oid,
                builtin.array,
                get_subtype(builtin.kind),
            )
        })
        .collect()
}

/// Parses a value of a built-in type from its UTF-8 text.
#[pyfunction]
pub fn load<'py>(
    py: Python<'py>,
    oid: u32,
    text: &[u8],
    conversions: Py<Conversions>,
    connection: Option<Py<BaseConnection>>,
) -> PyResult<Bound<'py, PyAny>> {
    let context = build_context(conversions, connection);
    let loader = context.create_loader(py);
    let decoder = loader.build_decoder(oid, DecoderScope::new(&TypeCatalog::default(), false))?;
    loader.load_text(&decoder, text)
}

/// A value's text in UTF-8 and its type's OID, or `None` for NULL.
#[pyfunction]
pub fn dump<'py>(
    value: &Bound<'py, PyAny>,
    conversions: Py<Conversions>,
) -> PyResult<Option<(Bound<'py, PyBytes>, u32)>> {
    let mut text = Vec::new();
    let oid = build_context(conversions, None)
        .create_dumper(value.py())
        .write_text(value, &mut text)?;
    Ok(oid.map(|oid| (PyBytes::new(value.py(), &text), oid)))
}

/// A value as an SQL literal.
#[pyfunction]
pub fn quote_literal<'py>(
    value: &Bound<'py, PyAny>,
    conversions: Py<Conversions>,
    connection: Option<Py<BaseConnection>>,
) -> PyResult<Bound<'py, PyAny>> {
    let mut text = Vec::new();
    build_context(conversions, connection)
        .create_dumper(value.py())
        .write_literal(value, &mut text)?;
    cpython::build_string(value.py(), &text)
}
