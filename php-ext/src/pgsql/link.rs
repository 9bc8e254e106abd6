//! The state of a `PgSql\Connection`: a handle, and what libpq keeps beside its socket.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use foldhash::HashMap;
use rpool_core::quote::Quoting;
use rpool_core::{Connection, Endpoint};

use super::exchange::Exchange;
use super::statements::Statements;
use super::{Return, fail};
use crate::driver::handle::Handle;
use crate::pdo::DriverError;
use crate::zend::{self, Severity, ini};

pub struct Link {
    pub handle: Rc<Handle>,
    /// Never borrowed while PHP code runs.
    pub exchange: RefCell<Exchange>,
    pub statements: RefCell<Statements>,
    pub endpoint: RefCell<Endpoint>,
    /// Without a final newline. Each request clears it.
    pub error_message: RefCell<Vec<u8>>,
    pub notices: RefCell<Vec<Vec<u8>>>,
    pub type_names: RefCell<HashMap<u32, Vec<u8>>>,
    pub table_names: RefCell<HashMap<u32, Vec<u8>>>,
    /// Escaping must work after the connection is lost.
    last_quoting: Cell<Quoting>,
}

impl Link {
    pub fn new(handle: Rc<Handle>) -> Result<Rc<Self>, DriverError> {
        let (endpoint, quoting) = handle.with_connection(|connection| {
            Ok((connection.endpoint().clone(), connection.quoting()))
        })?;
        handle.notice_queue.replace(Some(Vec::new()));
        Ok(Rc::new(Self {
            handle,
            exchange: RefCell::default(),
            statements: RefCell::default(),
            endpoint: RefCell::new(endpoint),
            error_message: RefCell::default(),
            notices: RefCell::default(),
            type_names: RefCell::default(),
            table_names: RefCell::default(),
            last_quoting: Cell::new(quoting),
        }))
    }

    /// Reads from the connection, which is borrowed again after `Rpool\release_all()`.
    pub fn inspect<R>(&self, callback: impl FnOnce(&mut Connection) -> R) -> Option<R> {
        self.handle
            .with_connection(|connection| Ok(callback(connection)))
            .ok()
    }

    pub fn get_quoting(&self) -> Quoting {
        if let Some(quoting) = self.inspect(|connection| connection.quoting()) {
            self.last_quoting.set(quoting);
        }
        self.last_quoting.get()
    }

    /// Starts a new session. Returns false if no connection could be borrowed.
    pub fn reconnect(&self) -> bool {
        self.discard_results();
        self.statements.take();
        self.error_message.take();
        let is_connected = self.record_error(self.handle.reconnect()).is_some();
        if let Some(endpoint) = self
            .handle
            .peek_connection(|connection| connection.endpoint().clone())
        {
            self.endpoint.replace(endpoint);
        }
        is_connected
    }

    /// Keeps the message of an error for `pg_last_error()`.
    pub fn record_error<T>(&self, result: Result<T, DriverError>) -> Option<T> {
        result
            .map_err(|error| {
                if let DriverError::Unreported(info) = error {
                    self.error_message.replace(info.message);
                }
            })
            .ok()
    }

    /// As in libpq, the error of a call that starts no request follows the previous one.
    pub fn append_error(&self, text: &str) {
        let mut message = self.error_message.borrow_mut();
        if !message.is_empty() {
            message.push(b'\n');
        }
        message.extend(text.bytes());
    }

    /// Emits the last error as a warning, and returns `false` to PHP.
    pub fn fail_with_last_error(&self, prefix: &str) -> Return {
        let message = self.error_message.borrow().clone();
        fail(Severity::Warning, &[prefix.as_bytes(), b": ", &message])
    }

    /// Applies `pgsql.ignore_notice` and `pgsql.log_notice` to the notices that have arrived.
    pub fn process_notices(&self) {
        let queue = self
            .handle
            .notice_queue
            .borrow_mut()
            .as_mut()
            .map(std::mem::take);
        for notice in queue.into_iter().flatten() {
            if ini::is_enabled("pgsql.ignore_notice") {
                continue;
            }
            if ini::is_enabled("pgsql.log_notice") {
                zend::emit_diagnostic(Severity::Notice, &notice);
            }
            self.notices.borrow_mut().push(notice);
        }
    }
}

impl Drop for Link {
    /// As in ext/pgsql, a request whose results were never read still completes.
    fn drop(&mut self) {
        self.discard_results();
        self.handle.close();
    }
}
