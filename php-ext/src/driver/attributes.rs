//! The attributes that PDO leaves to its drivers.

use std::rc::Rc;

use ext_php_rs::types::Zval;

use rpool_core::wait;

use super::handle::Handle;
use super::statement::Statement;
use crate::pdo::constants::*;
use crate::pdo::{self, Stmt};
use crate::pdo::{DriverError, GENERAL_ERROR, NO_CODE};
use crate::zend::value;

pub fn set_handle_attribute(handle: &Handle, attribute: i64, value: &Zval) -> bool {
    let (flag, is_inverted) = match attribute {
        ATTR_EMULATE_PREPARES => (&handle.emulates_prepares, false),
        ATTR_DISABLE_PREPARES => (&handle.disables_prepares, false),
        ATTR_PREFETCH if cfg!(php85) => (&handle.streams_rows, true),
        _ => return false,
    };
    pdo::parse_bool_attribute(value)
        .map(|is_enabled| flag.set(is_enabled != is_inverted))
        .is_some()
}

pub fn get_handle_attribute(
    handle: &Rc<Handle>,
    attribute: i64,
) -> Result<Option<Zval>, DriverError> {
    let text = match attribute {
        ATTR_EMULATE_PREPARES => return Ok(Some(value::bool(handle.emulates_prepares.get()))),
        ATTR_DISABLE_PREPARES => return Ok(Some(value::bool(handle.disables_prepares.get()))),
        ATTR_CLIENT_VERSION => env!("CARGO_PKG_VERSION").into(),
        ATTR_CONNECTION_STATUS => match handle.with_connection(|_| Ok(())) {
            Ok(()) => "Connection OK; waiting to send.".into(),
            Err(_) => "Bad connection.".into(),
        },
        ATTR_SERVER_VERSION => {
            handle.with_connection(|connection| Ok(connection.parameter("server_version").unwrap_or_default().to_owned()))?
        }
        ATTR_SERVER_INFO => handle.with_connection(|connection| {
            let pid = wait::block_on(connection.pin_backend())?;
            let setting = |name| connection.parameter(name).unwrap_or_default();
            Ok(format!(
                "PID: {pid}; Client Encoding: {}; Is Superuser: {}; Session Authorization: {}; Date Style: {}",
                setting("client_encoding"),
                setting("is_superuser"),
                setting("session_authorization"),
                setting("DateStyle"),
            ))
        })?,
        _ => return Ok(None),
    };
    Ok(Some(value::string(text)))
}

pub fn get_statement_attribute(
    statement: &Statement,
    stmt: Stmt<'_>,
    attribute: i64,
) -> Option<Zval> {
    (attribute == ATTR_RESULT_MEMORY_SIZE).then(|| {
        if stmt.is_executed() {
            return value::int(statement.result.borrow().memory_size() as i64);
        }
        stmt.record_error::<Handle>(DriverError::new(
            GENERAL_ERROR,
            NO_CODE,
            "statement has not been executed yet",
        ));
        value::null()
    })
}
