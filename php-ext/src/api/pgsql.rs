//! pdo_pgsql's own methods: those of `Pdo\Pgsql`, and the older `pgsql…` ones of `PDO`.

use std::rc::Rc;
use std::time::{Duration, Instant};

use ext_php_rs::flags::DataType;
use ext_php_rs::types::{ZendHashTable, Zval};
use rpool_core::{Notification, WakeReason};

use crate::driver::handle::Handle;
use crate::driver::{commands, copy, large_object};
use crate::pdo::DriverError;
use crate::pdo::constants::*;
use crate::pdo::{Dbh, PgsqlMethod};
use crate::zend::{self, Argument, Call, Parameter, Signature, handler, value};

macro_rules! methods {
    ($($name:literal $legacy_name:expr => $body:ident($($parameter:expr),*) $returns:expr;)*) => {
        pub static METHODS: &[PgsqlMethod] = &[$(PgsqlMethod {
            legacy_name: $legacy_name,
            signature: Signature {
                name: $name,
                handler: handler!($body),
                parameters: &[$($parameter),*],
                returns: $returns,
            },
        }),*];
    };
}

const TABLE: Parameter = Parameter("tableName", DataType::String, None);
const ROWS: Parameter = Parameter("rows", DataType::Array, None);
const FILE: Parameter = Parameter("filename", DataType::String, None);
const SEPARATOR: Parameter = Parameter("separator", DataType::String, Some(r#""\t""#));
const NULL_AS: Parameter = Parameter("nullAs", DataType::String, Some(r#""\\\\N""#));
const FIELDS: Parameter = Parameter("fields", DataType::String, Some("null"));
const OID: Parameter = Parameter("oid", DataType::String, None);
const MODE: Parameter = Parameter("mode", DataType::String, Some(r#""rb""#));
const FETCH_MODE: Parameter = Parameter("fetchMode", DataType::Long, Some("PDO::FETCH_DEFAULT"));
const TIMEOUT: Parameter = Parameter("timeoutMilliseconds", DataType::Long, Some("0"));
const INPUT: Parameter = Parameter("input", DataType::String, None);
const CALLBACK: Parameter = Parameter("callback", DataType::Mixed, None);
const BOOL: Option<DataType> = Some(DataType::Bool);

methods! {
    "escapeIdentifier" None => escape_identifier(INPUT) Some(DataType::String);
    "copyFromArray" Some("pgsqlCopyFromArray") => copy_from_array(TABLE, ROWS, SEPARATOR, NULL_AS, FIELDS) BOOL;
    "copyFromFile" Some("pgsqlCopyFromFile") => copy_from_file(TABLE, FILE, SEPARATOR, NULL_AS, FIELDS) BOOL;
    "copyToArray" Some("pgsqlCopyToArray") => copy_to_array(TABLE, SEPARATOR, NULL_AS, FIELDS) None;
    "copyToFile" Some("pgsqlCopyToFile") => copy_to_file(TABLE, FILE, SEPARATOR, NULL_AS, FIELDS) BOOL;
    "lobCreate" Some("pgsqlLOBCreate") => lob_create() None;
    "lobOpen" Some("pgsqlLOBOpen") => lob_open(OID, MODE) None;
    "lobUnlink" Some("pgsqlLOBUnlink") => lob_unlink(OID) BOOL;
    "getNotify" Some("pgsqlGetNotify") => get_notify(FETCH_MODE, TIMEOUT) None;
    "getPid" Some("pgsqlGetPid") => get_pid() Some(DataType::Long);
    "setNoticeCallback" None => set_notice_callback(CALLBACK) Some(DataType::Void);
}

fn get_receiver<'a>(call: &'a Call<'_>) -> Option<(Dbh<'a>, Rc<Handle>)> {
    let found = call
        .this()
        .and_then(Dbh::from_object)
        .and_then(|dbh| Some((dbh, dbh.handle::<Handle>()?)));
    if found.is_none() {
        zend::throw_error("this PDO object is not connected through rpool");
    }
    found
}

/// Runs `callback` like a method of PDO: an error follows the error mode, and returns false.
fn run_method(
    call: &Call<'_>,
    callback: impl FnOnce(&Rc<Handle>) -> Result<Zval, DriverError>,
) -> Option<Zval> {
    let (dbh, handle) = get_receiver(call)?;
    dbh.clear_error();
    Some(callback(&handle).unwrap_or_else(|error| {
        dbh.raise_error::<Handle>(error);
        value::bool(false)
    }))
}

fn to_true((): ()) -> Zval {
    value::bool(true)
}

fn escape_identifier(call: &Call<'_>) -> Option<Zval> {
    let [Argument::Text(name)] = call.parse_arguments(c"S")? else {
        return None;
    };
    run_method(call, |handle| {
        commands::quote_identifier(handle, name).map(value::string)
    })
}

fn to_copy_options<'a>(
    [table, separator, null_as, fields]: [Argument<'a>; 4],
) -> copy::CopyOptions<'a> {
    copy::CopyOptions {
        table: table.as_text().unwrap_or_default(),
        separator: separator.as_text(),
        null_as: null_as.as_text(),
        fields: fields.as_text(),
    }
}

fn copy_from_array(call: &Call<'_>) -> Option<Zval> {
    let spec = if cfg!(php85) { c"Sz|SSS!" } else { c"Sa|SSS!" };
    let [table, Argument::Value(rows), separator, null_as, fields] = call.parse_arguments(spec)?
    else {
        return None;
    };
    if !rows.is_iterable() {
        zend::throw_type_error(2, "Traversable|array", rows);
        return None;
    }
    if !cfg!(php85) && rows.array().is_some_and(ZendHashTable::is_empty) {
        let message = if cfg!(php84) {
            "must not be empty"
        } else {
            "cannot be empty"
        };
        zend::throw_value_error(2, message);
        return None;
    }
    run_method(call, |handle| {
        copy::copy_from_array(
            handle,
            &to_copy_options([table, separator, null_as, fields]),
            rows,
        )
        .map(to_true)
    })
}

fn copy_from_file(call: &Call<'_>) -> Option<Zval> {
    let [table, Argument::Text(path), separator, null_as, fields] =
        call.parse_arguments(c"SP|SSS!")?
    else {
        return None;
    };
    run_method(call, |handle| {
        copy::copy_from_file(
            handle,
            &to_copy_options([table, separator, null_as, fields]),
            path,
        )
        .map(to_true)
    })
}

fn copy_to_array(call: &Call<'_>) -> Option<Zval> {
    let options = to_copy_options(call.parse_arguments(c"S|SSS!")?);
    run_method(call, |handle| copy::copy_to_array(handle, &options))
}

fn copy_to_file(call: &Call<'_>) -> Option<Zval> {
    let [table, Argument::Text(path), separator, null_as, fields] =
        call.parse_arguments(c"SP|SSS!")?
    else {
        return None;
    };
    run_method(call, |handle| {
        copy::copy_to_file(
            handle,
            &to_copy_options([table, separator, null_as, fields]),
            path,
        )
        .map(to_true)
    })
}

/// An invalid OID becomes 0, which names no object, so that the server reports the error.
fn parse_oid(text: Argument<'_>) -> u32 {
    String::from_utf8_lossy(text.as_text().unwrap_or_default())
        .trim()
        .parse()
        .unwrap_or(0)
}

fn lob_create(call: &Call<'_>) -> Option<Zval> {
    let [] = call.parse_arguments(c"")?;
    run_method(call, |handle| {
        large_object::create(handle).map(value::string)
    })
}

fn lob_open(call: &Call<'_>) -> Option<Zval> {
    let [name, mode] = call.parse_arguments(c"S|S")?;
    let is_writable = mode
        .as_text()
        .is_some_and(|mode| mode.contains(&b'w') || mode.contains(&b'+'));
    let pdo = value::object(call.this()?);
    run_method(call, |handle| {
        large_object::open(handle, pdo, parse_oid(name), is_writable)
    })
}

fn lob_unlink(call: &Call<'_>) -> Option<Zval> {
    let [name] = call.parse_arguments(c"S")?;
    run_method(call, |handle| {
        large_object::unlink(handle, parse_oid(name)).map(to_true)
    })
}

fn get_notify(call: &Call<'_>) -> Option<Zval> {
    let [mode, timeout] = call.parse_arguments(c"|ll")?;
    let (dbh, _) = get_receiver(call)?;
    let mode = mode
        .as_int()
        .filter(|&mode| mode != FETCH_DEFAULT)
        .unwrap_or(dbh.default_fetch_mode());
    if ![FETCH_BOTH, FETCH_ASSOC, FETCH_NUM].contains(&mode) {
        let message = "must be one of PDO::FETCH_BOTH, PDO::FETCH_ASSOC, or PDO::FETCH_NUM";
        zend::throw_value_error(1, message);
        return None;
    }
    let Ok(milliseconds) = u64::try_from(timeout.as_int().unwrap_or(0)) else {
        zend::throw_value_error(2, "must be greater than or equal to 0");
        return None;
    };
    let max_milliseconds = i32::MAX as u64;
    if milliseconds > max_milliseconds {
        zend::emit_warning(&format!("Timeout was shrunk to {max_milliseconds}"));
    }
    run_method(call, |handle| {
        let found = wait_for_notification(
            handle,
            Duration::from_millis(milliseconds.min(max_milliseconds)),
        )?;
        Ok(found.map_or(value::bool(false), |notification| {
            to_notification_array(&notification, mode)
        }))
    })
}

/// A signal ends the wait, so that a worker's handler can run.
fn wait_for_notification(
    handle: &Rc<Handle>,
    timeout: Duration,
) -> Result<Option<Notification>, DriverError> {
    let (deadline, mut wake_reason) = (Instant::now() + timeout, WakeReason::Ready);
    loop {
        handle.poll()?;
        let remaining = deadline.saturating_duration_since(Instant::now());
        let (found, interest) = handle.with_connection(|connection| {
            Ok((
                connection.take_notification(),
                connection.readable(Some(remaining)),
            ))
        })?;
        if found.is_some() || remaining.is_zero() || wake_reason == WakeReason::Interrupted {
            return Ok(found);
        }
        wake_reason = interest.block();
    }
}

fn to_notification_array(notification: &Notification, mode: i64) -> Zval {
    let fields = || {
        let payload = Some(&notification.payload).filter(|payload| !payload.is_empty());
        [
            ("message", value::string(&notification.channel)),
            ("pid", value::int(notification.pid)),
        ]
        .into_iter()
        .chain(payload.map(|payload| ("payload", value::string(payload))))
    };
    let mut table = ZendHashTable::new();
    if mode != FETCH_ASSOC {
        fields().for_each(|(_, field)| value::push(&mut table, field));
    }
    if mode != FETCH_NUM {
        fields().for_each(|(name, field)| value::insert(&mut table, name, field));
    }
    value::array(table)
}

fn get_pid(call: &Call<'_>) -> Option<Zval> {
    let [] = call.parse_arguments(c"")?;
    match get_receiver(call)?.1.is_lost() {
        true => Some(value::int(0)),
        false => run_method(call, |handle| handle.pin_backend().map(value::int)),
    }
}

fn set_notice_callback(call: &Call<'_>) -> Option<Zval> {
    let [callback] = call.parse_arguments(c"z!")?;
    let callback = match callback.as_value() {
        Some(callback) => Some(value::to_closure(callback, "a valid callback or null")?),
        None => None,
    };
    let replaced = get_receiver(call)?.1.notice_callback.replace(callback);
    drop(replaced);
    Some(value::null())
}
