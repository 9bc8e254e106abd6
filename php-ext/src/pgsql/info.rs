//! The properties of a link and its session.

use ext_php_rs::types::{ZendHashTable, Zval};
use rpool_core::{ContextVisibility, TransactionStatus, Verbosity};

use super::connect::{Target, read_optional_link};
use super::link::Link;
use super::{Return, escape, objects, throw_value_error};
use crate::zend::{self, Arguments, value};

const PROTOCOL_VERSION: i64 = 3;
const VERSION_PARAMETERS: [&str; 10] = [
    "server_encoding",
    "client_encoding",
    "is_superuser",
    "session_authorization",
    "DateStyle",
    "IntervalStyle",
    "TimeZone",
    "integer_datetimes",
    "standard_conforming_strings",
    "application_name",
];

const NOTICE_LAST: i64 = 1;
const NOTICE_ALL: i64 = 2;
const NOTICE_CLEAR: i64 = 3;

/// libpq's `PGTransactionStatusType`.
enum TransactionCode {
    Idle,
    Active,
    InTransaction,
    InError,
    Unknown,
}

fn get_parameter(link: &Link, name: &str) -> Option<Zval> {
    link.inspect(|connection| connection.parameter(name).map(str::to_owned))?
        .map(value::string)
}

pub fn get_dbname(arguments: &mut Arguments<'_>) -> Return {
    Ok(value::string(
        read_optional_link(arguments)?.handle.pool.config().dbname(),
    ))
}

pub fn get_host(arguments: &mut Arguments<'_>) -> Return {
    let host = read_optional_link(arguments)?
        .endpoint
        .borrow()
        .host
        .clone();
    Ok(value::string(host))
}

pub fn get_port(arguments: &mut Arguments<'_>) -> Return {
    let port = read_optional_link(arguments)?.endpoint.borrow().port;
    Ok(value::string(port.to_string()))
}

pub fn get_options(arguments: &mut Arguments<'_>) -> Return {
    let link = read_optional_link(arguments)?;
    let options = link
        .handle
        .pool
        .config()
        .startup_parameters()
        .find(|(name, _)| *name == "options");
    Ok(value::string(options.map_or("", |(_, options)| options)))
}

/// libpq no longer has this setting.
pub fn get_tty(arguments: &mut Arguments<'_>) -> Return {
    read_optional_link(arguments).map(|_| value::string(""))
}

pub fn get_version(arguments: &mut Arguments<'_>) -> Return {
    let (link, mut version) = (read_optional_link(arguments)?, ZendHashTable::new());
    // Applications compare this with versions of PostgreSQL.
    let client = zend::get_constant("PGSQL_LIBPQ_VERSION").unwrap_or_default();
    value::insert(&mut version, "client", client);
    value::insert(&mut version, "protocol", value::int(PROTOCOL_VERSION));
    value::insert(
        &mut version,
        "server",
        get_parameter(&link, "server_version").unwrap_or_default(),
    );
    for name in VERSION_PARAMETERS {
        value::insert(
            &mut version,
            name,
            get_parameter(&link, name).unwrap_or_default(),
        );
    }
    Ok(value::array(version))
}

pub fn get_jit(arguments: &mut Arguments<'_>) -> Return {
    let (link, mut settings) = (read_optional_link(arguments)?, ZendHashTable::new());
    for name in ["jit_provider", "jit"] {
        let outcome = link.run_script(format!("SHOW {name}").as_bytes());
        value::insert(
            &mut settings,
            name,
            outcome.get_first_field().map_or_default(value::string),
        );
    }
    Ok(value::array(settings))
}

pub fn get_parameter_status(arguments: &mut Arguments<'_>) -> Return {
    let (target, name) = (Target::read(arguments, 2)?, arguments.read_text()?);
    let parameter = get_parameter(&*target.resolve()?, &String::from_utf8_lossy(name));
    Ok(parameter.unwrap_or(value::bool(false)))
}

pub fn get_client_encoding(arguments: &mut Arguments<'_>) -> Return {
    Ok(
        get_parameter(&*read_optional_link(arguments)?, "client_encoding")
            .unwrap_or(value::string("")),
    )
}

pub fn set_client_encoding(arguments: &mut Arguments<'_>) -> Return {
    let (target, name) = (Target::read(arguments, 2)?, arguments.read_text()?);
    let link = target.resolve()?;
    let name = link.record_error(escape::to_driver_error(escape::quote_literal(
        link.get_quoting(),
        name,
    )));
    let is_set = name.is_some_and(|name| {
        link.run_script(&[b"set client_encoding to ", &name[..]].concat())
            .error
            .is_none()
    });
    Ok(value::int(if is_set { 0 } else { -1 }))
}

pub fn get_connection_status(arguments: &mut Arguments<'_>) -> Return {
    Ok(value::int(
        objects::read::<Link>(arguments)?.handle.is_lost(),
    ))
}

pub fn get_transaction_status(arguments: &mut Arguments<'_>) -> Return {
    let link = objects::read::<Link>(arguments)?;
    let code = match link.handle.transaction_status() {
        _ if link.handle.is_lost() => TransactionCode::Unknown,
        _ if link.is_active() => TransactionCode::Active,
        None | Some(TransactionStatus::Idle) => TransactionCode::Idle,
        Some(TransactionStatus::Open) => TransactionCode::InTransaction,
        Some(TransactionStatus::Failed) => TransactionCode::InError,
    };
    Ok(value::int(code as i64))
}

pub fn get_pid(arguments: &mut Arguments<'_>) -> Return {
    Ok(value::int(
        objects::read::<Link>(arguments)?
            .handle
            .pin_backend()
            .unwrap_or(0),
    ))
}

pub fn get_last_error(arguments: &mut Arguments<'_>) -> Return {
    let message = read_optional_link(arguments)?
        .error_message
        .borrow()
        .clone();
    Ok(value::string(message))
}

pub fn get_last_notice(arguments: &mut Arguments<'_>) -> Return {
    let (link, mode) = (
        objects::read::<Link>(arguments)?,
        arguments.read_int_or(NOTICE_LAST)?,
    );
    link.process_notices();
    let mut notices = link.notices.borrow_mut();
    zend::catch_bailout(|| match mode {
        NOTICE_LAST => Ok(value::string(notices.last().map_or(&[][..], Vec::as_slice))),
        NOTICE_ALL => Ok(value::list(notices.iter().map(value::string))),
        NOTICE_CLEAR => {
            notices.clear();
            Ok(value::bool(true))
        }
        _ => Err(throw_value_error(
            2,
            "must be one of PGSQL_NOTICE_LAST, PGSQL_NOTICE_ALL, or PGSQL_NOTICE_CLEAR",
        )),
    })
}

pub fn set_error_verbosity(arguments: &mut Arguments<'_>) -> Return {
    let (target, code) = (Target::read(arguments, 2)?, arguments.read_int()?);
    let link = target.resolve()?;
    let mut format = link.handle.message_format.get();
    let verbosity = match code {
        // ext/pgsql tests the code as a bit mask, so it refuses `PGSQL_ERRORS_TERSE`, which is 0.
        _ if code & 3 == 0 => return Ok(value::bool(false)),
        2 => Verbosity::Verbose,
        3 => Verbosity::Sqlstate,
        _ => Verbosity::Default,
    };
    let previous = std::mem::replace(&mut format.verbosity, verbosity);
    link.handle.message_format.set(format);
    Ok(value::int(previous as i64))
}

pub fn set_error_context_visibility(arguments: &mut Arguments<'_>) -> Return {
    let (link, code) = (objects::read::<Link>(arguments)?, arguments.read_int()?);
    let mut format = link.handle.message_format.get();
    let visibility = match code {
        0 => ContextVisibility::Never,
        1 => ContextVisibility::Errors,
        2 => ContextVisibility::Always,
        _ => {
            return Err(throw_value_error(
                2,
                "must be one of PGSQL_SHOW_CONTEXT_NEVER, PGSQL_SHOW_CONTEXT_ERRORS or PGSQL_SHOW_CONTEXT_ALWAYS",
            ));
        }
    };
    let previous = std::mem::replace(&mut format.context, visibility);
    link.handle.message_format.set(format);
    Ok(value::int(previous as i64))
}

/// A pooled link is never traced.
pub fn untrace(arguments: &mut Arguments<'_>) -> Return {
    read_optional_link(arguments).map(|_| value::bool(true))
}
