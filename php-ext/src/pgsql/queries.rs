//! Running and sending commands, and the other asynchronous calls.

use std::rc::Rc;

use ext_php_rs::types::ZendHashTable;
use rpool_core::encrypt_password;

use super::connect::Target;
use super::link::Link;
use super::result::Outcome;
use super::statements::{Command, Values};
use super::{Return, escape, fail, fetch, objects, require, throw_value_error};
use crate::zend::hook::Exit;
use crate::zend::{self, Arguments, Severity, socket_stream, value};

type CommandReader = for<'a> fn(&mut Arguments<'a>) -> Result<Command<'a>, Exit>;

pub fn read_script<'a>(arguments: &mut Arguments<'a>) -> Result<Command<'a>, Exit> {
    arguments.read_text().map(Command::Script)
}

pub fn read_query<'a>(arguments: &mut Arguments<'a>) -> Result<Command<'a>, Exit> {
    Ok(Command::Query(
        arguments.read_text()?,
        read_values(arguments)?,
    ))
}

pub fn read_prepare<'a>(arguments: &mut Arguments<'a>) -> Result<Command<'a>, Exit> {
    Ok(Command::Prepare {
        name: arguments.read_text()?,
        sql: arguments.read_text()?,
    })
}

pub fn read_execute<'a>(arguments: &mut Arguments<'a>) -> Result<Command<'a>, Exit> {
    Ok(Command::Execute {
        name: arguments.read_text()?,
        values: read_values(arguments)?,
    })
}

fn read_values(arguments: &mut Arguments<'_>) -> Result<Values, Exit> {
    let mut values = Values::new();
    value::for_each(arguments.read_array()?, &mut |element| {
        let text = match element.dereference().is_null() {
            true => Some(value::null()),
            false => value::to_string(element),
        };
        text.map(|text| values.push(text)).is_some()
    });
    match zend::is_exception_pending() {
        true => Err(Exit::Thrown),
        false => Ok(values),
    }
}

/// `pg_query()` and its kin. A call has `full_count` arguments if it names the connection.
pub fn run(
    arguments: &mut Arguments<'_>,
    full_count: usize,
    read_command: CommandReader,
) -> Return {
    let (target, command) = (
        Target::read(arguments, full_count)?,
        read_command(arguments)?,
    );
    let link = target.resolve()?;
    if link.discard_results() {
        zend::emit_diagnostic(
            Severity::Notice,
            "Found results on this connection. Use pg_get_result() to get these results first",
        );
    }
    return_outcome(&link, link.run_command(command))
}

/// A result object, or a warning and `false`.
pub fn return_outcome(link: &Rc<Link>, outcome: Outcome) -> Return {
    match outcome.is_success() {
        true => Ok(outcome.into_object(link)),
        false => link.fail_with_last_error("Query failed"),
    }
}

/// `pg_send_query()` and its kin.
pub fn send(arguments: &mut Arguments<'_>, read_command: CommandReader) -> Return {
    let (link, command) = (objects::read::<Link>(arguments)?, read_command(arguments)?);
    if link.next_result().is_some() {
        link.error_message
            .replace(b"another command is already in progress".into());
        return fail(Severity::Notice, &[b"There are results on this connection. Call pg_get_result() until it returns FALSE"]);
    }
    let is_started = link.record_error(link.start_command(command)).is_some();
    if is_started {
        link.flush_request();
    }
    Ok(value::bool(is_started))
}

pub fn close_statement(arguments: &mut Arguments<'_>) -> Return {
    let (link, name) = (objects::read::<Link>(arguments)?, arguments.read_text()?);
    require(!name.is_empty())?;
    link.discard_results();
    let outcome = link.close_statement(name);
    Ok(if outcome.is_success() {
        outcome.into_object(&link)
    } else {
        value::bool(false)
    })
}

pub fn get_result(arguments: &mut Arguments<'_>) -> Return {
    let link = objects::read::<Link>(arguments)?;
    let outcome = link.next_result();
    link.process_notices();
    Ok(outcome.map_or(value::bool(false), |outcome| outcome.into_object(&link)))
}

pub fn is_busy(arguments: &mut Arguments<'_>) -> Return {
    let link = objects::read::<Link>(arguments)?;
    link.consume_input();
    link.process_notices();
    Ok(value::bool(link.is_busy()))
}

pub fn consume_input(arguments: &mut Arguments<'_>) -> Return {
    Ok(value::bool(
        objects::read::<Link>(arguments)?.consume_input(),
    ))
}

pub fn flush(arguments: &mut Arguments<'_>) -> Return {
    let link = objects::read::<Link>(arguments)?;
    if link.is_running() {
        link.flush_request();
    }
    Ok(value::bool(!link.handle.is_lost()))
}

pub fn cancel(arguments: &mut Arguments<'_>) -> Return {
    let link = objects::read::<Link>(arguments)?;
    // A cancel retires the connection, so none is sent without a request.
    if link.is_running() && link.get_copy_status().is_none() {
        link.inspect(|connection| connection.cancel_handle().cancel());
    }
    link.discard_results();
    Ok(value::bool(!link.handle.is_lost()))
}

pub fn set_chunk_size(arguments: &mut Arguments<'_>) -> Return {
    let (link, row_count) = (objects::read::<Link>(arguments)?, arguments.read_int()?);
    require((1..=i32::MAX.into()).contains(&row_count))?;
    Ok(value::bool(link.set_chunk_size(row_count as usize)))
}

pub fn get_socket(arguments: &mut Arguments<'_>) -> Return {
    let link = Rc::downgrade(&objects::read::<Link>(arguments)?);
    let get_descriptor = move || {
        let link = link.upgrade()?;
        link.handle.pin_backend().ok()?;
        link.inspect(rpool_core::Connection::expose_socket)?.ok()
    };
    Ok(socket_stream::create(Box::new(get_descriptor)))
}

pub fn get_notification(arguments: &mut Arguments<'_>) -> Return {
    let (link, mode) = (
        objects::read::<Link>(arguments)?,
        arguments.read_int_or(fetch::ASSOC)?,
    );
    if mode & fetch::BOTH == 0 {
        return Err(throw_value_error(2, fetch::INVALID_MODE));
    }
    link.consume_input();
    let Ok(Some(notification)) = link
        .handle
        .with_attached_connection(None, |connection| Ok(connection.take_notification()))
    else {
        return Ok(value::bool(false));
    };
    let fields = [
        ("message", value::string(notification.channel)),
        ("pid", value::int(notification.pid)),
        ("payload", value::string(notification.payload)),
    ];
    let mut table = ZendHashTable::new();
    for (_, field) in fields.iter().filter(|_| mode & fetch::NUM != 0) {
        value::push(&mut table, field.shallow_clone());
    }
    for (name, field) in fields.into_iter().filter(|_| mode & fetch::ASSOC != 0) {
        value::insert(&mut table, name, field);
    }
    Ok(value::array(table))
}

pub fn change_password(arguments: &mut Arguments<'_>) -> Return {
    let link = objects::read::<Link>(arguments)?;
    let (user, password) = (arguments.read_bytes()?, arguments.read_bytes()?);
    require(!user.is_empty() && !password.is_empty())?;
    let [user, password] = [user, password].map(value::truncate_at_nul);
    let change = || {
        let setting = link.run_script(b"SHOW password_encryption");
        let hash = link.record_error(
            encrypt_password(setting.get_first_field()?, user, password).map_err(Into::into),
        )?;
        let user = link.record_error(escape::to_driver_error(
            link.get_quoting().quote_identifier(user),
        ))?;
        // The hash is hexadecimal or base64, with `$` and `:` as separators.
        let sql = [
            b"ALTER USER ",
            &user[..],
            b" PASSWORD '",
            hash.as_bytes(),
            b"'",
        ]
        .concat();
        Some(link.run_script(&sql).is_success())
    };
    Ok(value::bool(change() == Some(true)))
}
