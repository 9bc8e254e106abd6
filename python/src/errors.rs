//! The core's errors as the exceptions of `rpool.errors`.

use pyo3::prelude::*;
use pyo3::types::PyDict;
use rpool_core::{Diagnostic, Error, Sql};

pyo3::import_exception!(rpool.errors, ConnectionTimeout);
pyo3::import_exception!(rpool.errors, DataError);
pyo3::import_exception!(rpool.errors, InFailedSqlTransaction);
pyo3::import_exception!(rpool.errors, InterfaceError);
pyo3::import_exception!(rpool.errors, NotSupportedError);
pyo3::import_exception!(rpool.errors, OperationalError);
pyo3::import_exception!(rpool.errors, PipelineAborted);
pyo3::import_exception!(rpool.errors, PoolClosed);
pyo3::import_exception!(rpool.errors, PoolTimeout);
pyo3::import_exception!(rpool.errors, ProgrammingError);

/// Converts an error that belongs to no statement and no session.
pub fn convert_error(py: Python<'_>, error: Error) -> PyErr {
    let decode = |text: &[u8]| String::from_utf8_lossy(text).into_owned();
    convert_session_error(py, error, None, "UTF8", &decode)
}

/// Converts an error of `sql`. `decode` converts text from the client encoding, `encoding`.
#[cold]
pub fn convert_session_error(
    py: Python<'_>,
    error: Error,
    sql: Option<&Sql>,
    encoding: &str,
    decode: &dyn Fn(&[u8]) -> String,
) -> PyErr {
    let from_server = |diagnostic: &Diagnostic, message: String, fatal: bool| {
        let build = || {
            let fields = convert_diagnostic(py, diagnostic, decode)?;
            imported!(py, "rpool.errors", "_build_server_error")?.call1((message, fields, fatal))
        };
        build().map_or_else(|error| error, PyErr::from_value)
    };
    match error {
        Error::Server(diagnostic) => {
            let text = diagnostic.format_like_libpq(sql.map(Sql::as_bytes), encoding);
            let text = decode(&text);
            let message = text
                .split_once(":  ")
                .map_or(&*text, |(_severity, rest)| rest);
            from_server(&diagnostic, message.trim_end().to_owned(), false)
        }
        Error::Connect { message, server } | Error::Lost { message, server } => match server {
            Some(diagnostic) => from_server(&diagnostic, message, true),
            // libpq's wording for an expired `connect_timeout`.
            None if message.ends_with("failed: timeout expired") => {
                ConnectionTimeout::new_err(message)
            }
            None => OperationalError::new_err(message),
        },
        Error::RolledBack => InFailedSqlTransaction::new_err(error.to_string()),
        Error::Timeout(message) => PoolTimeout::new_err(message),
        Error::Token(message) => OperationalError::new_err(message),
        Error::Value(message) => DataError::new_err(message),
        Error::Config(message) | Error::Usage(message) => ProgrammingError::new_err(message),
    }
}

/// The fields of an error or notice, keyed by their protocol codes.
pub fn convert_diagnostic<'py>(
    py: Python<'py>,
    diagnostic: &Diagnostic,
    decode: &dyn Fn(&[u8]) -> String,
) -> PyResult<Bound<'py, PyDict>> {
    let fields = PyDict::new(py);
    for code in *b"SVCMDHPpqWstcdnFLR" {
        if let Some(value) = diagnostic.field(code) {
            fields.set_item(char::from(code), decode(value))?;
        }
    }
    Ok(fields)
}

pub fn build_misplaced_copy_error() -> PyErr {
    ProgrammingError::new_err("COPY cannot be used with this method: use cursor.copy()")
}

pub fn build_connection_closed_error() -> PyErr {
    OperationalError::new_err("the connection is closed: it was released to its pool")
}
