//! The state behind a PDO object or a `PgSql\Connection`: a pool, and at most one connection borrowed from it.

use std::cell::{Cell, RefCell};
use std::hash::BuildHasher;
use std::ops::ControlFlow;
use std::rc::{Rc, Weak};
use std::time::Duration;

use ext_php_rs::types::Zval;
use rpool_core::{
    Connection, Diagnostic, Error, Event, Interest, MessageFormat, Pool, Request, Sql,
    TransactionStatus, wait,
};

use super::active_handles::{self, ActiveHandle};
use super::call_site::find_call_site;
use super::error::{CONNECTION_DOES_NOT_EXIST, NO_ACTIVE_TRANSACTION, convert_error};
use super::fiber_owners::FiberOwners;
use super::log;
use super::named_options::NamedOptions;
use crate::pdo::{DriverError, ErrorInfo, FATAL_ERROR};
use crate::zend::stream::StreamCloser;
use crate::zend::{self, FiberId, value};

enum ConnectionState {
    Attached(Connection),
    /// The next use borrows a connection.
    Detached,
    /// The slot was returned to the pool immediately, so that the application can reconnect.
    Lost,
    /// The application released or parked the connection. The text says which, for error messages.
    Closed(&'static str),
}

/// A statement whose rows are still arriving on the handle's connection.
pub trait RowStream {
    /// Reads the remaining rows into memory, so that the connection can run another request.
    fn buffer_rows(&self);

    /// Reads and discards the remaining rows. A cancel could undo a write, or the transaction.
    fn discard_rows(&self);
}

pub struct Handle {
    pub pool: Pool,
    /// Never borrowed while PHP code runs, or while the engine allocates.
    state: RefCell<ConnectionState>,
    /// Incremented on each release, so that nothing opened on one connection is used on the next.
    borrow_id: Cell<u64>,
    /// A request in progress has called PHP code, which must not start another request.
    is_running_callback: Cell<bool>,
    cursor_count: Cell<u32>,
    fiber_owners: FiberOwners,
    /// Those of the constructor call, to compare when a persistent handle is reused.
    pub named_options: RefCell<NamedOptions>,
    pub last_error: RefCell<Option<ErrorInfo>>,
    pub notice_callback: RefCell<Option<Zval>>,
    /// If present, formatted notices are appended to it.
    pub notice_queue: RefCell<Option<Vec<Vec<u8>>>>,
    pub message_format: Cell<MessageFormat>,
    pub row_stream: Cell<Option<Weak<dyn RowStream>>>,
    pub large_objects: RefCell<Vec<StreamCloser>>,
    pub emulates_prepares: Cell<bool>,
    pub disables_prepares: Cell<bool>,
    pub streams_rows: Cell<bool>,
}

/// The reason that `receive` stopped reading events.
enum ReceiveProgress {
    Wait(Interest),
    Notice(Diagnostic),
    Paused,
    Done,
}

impl Handle {
    fn new(pool: Pool, connection: Connection) -> Rc<Self> {
        let handle = Rc::new(Self {
            pool,
            state: RefCell::new(ConnectionState::Attached(connection)),
            borrow_id: Cell::default(),
            is_running_callback: Cell::default(),
            cursor_count: Cell::default(),
            fiber_owners: FiberOwners::default(),
            named_options: RefCell::default(),
            last_error: RefCell::default(),
            notice_callback: RefCell::default(),
            notice_queue: RefCell::default(),
            message_format: Cell::default(),
            row_stream: Cell::default(),
            large_objects: RefCell::default(),
            emulates_prepares: Cell::default(),
            disables_prepares: Cell::default(),
            streams_rows: Cell::default(),
        });
        handle.fiber_owners.record_use(false);
        active_handles::add(handle.clone());
        handle
    }

    pub fn borrow(pool: Pool, timeout: Option<Duration>) -> Result<Rc<Self>, Error> {
        let connection = active_handles::borrow_connection(&pool, timeout)?;
        Ok(Self::new(pool, connection))
    }

    pub fn resume(pool: Pool, token: &str) -> Result<Rc<Self>, Error> {
        let connection = wait::block_on(pool.resume(token, find_call_site()))?;
        let handle = Self::new(pool, connection);
        // The session may still have cursors that an earlier handle named.
        handle
            .cursor_count
            .set(std::hash::RandomState::new().hash_one(0) as u32);
        Ok(handle)
    }

    fn reattach_connection(self: &Rc<Self>) -> Result<(), Error> {
        let connection = active_handles::borrow_connection(&self.pool, None)?;
        // A destructor that ran meanwhile may have used this handle.
        if !matches!(*self.state.borrow(), ConnectionState::Attached(_)) {
            self.state.replace(ConnectionState::Attached(connection));
            self.fiber_owners.record_use(false);
            active_handles::add(self.clone());
        }
        Ok(())
    }

    /// Keeps the attached connection if it is alive, and otherwise borrows a new one.
    pub fn ensure_live_connection(self: &Rc<Self>) -> Result<(), Error> {
        if self.is_running_callback.get()
            || self.peek_connection(|_| ()).is_some() && self.poll().is_ok()
        {
            return Ok(());
        }
        self.detach_connection();
        self.reattach_connection()
    }

    /// Starts a new session on another backend. If no connection can be borrowed, the handle is lost.
    pub fn reconnect(self: &Rc<Self>) -> Result<(), DriverError> {
        self.buffer_pending_rows()?;
        if let Some(connection) = self.take_connection(ConnectionState::Detached) {
            connection.retire();
        }
        self.reattach_connection().map_err(|error| {
            self.replace_state(ConnectionState::Lost);
            error.into()
        })
    }

    /// Ends the borrow, after closing the row stream and large objects.
    fn take_connection(&self, next_state: ConnectionState) -> Option<Connection> {
        if let Some(statement) = self.take_row_stream() {
            statement.discard_rows();
        }
        self.close_large_objects();
        self.replace_state(next_state)
    }

    fn replace_state(&self, next_state: ConnectionState) -> Option<Connection> {
        let ConnectionState::Attached(connection) = self.state.replace(next_state) else {
            return None;
        };
        self.borrow_id.update(|borrow_id| borrow_id + 1);
        active_handles::remove(self);
        Some(connection)
    }

    pub fn release(&self) {
        active_handles::release_connection(
            self.take_connection(ConnectionState::Closed("released to its pool")),
        );
    }

    /// Called when the last PDO object is freed. A persistent handle can be reused afterwards.
    pub fn close(&self) {
        let callback = self.notice_callback.take();
        self.detach_connection();
        if callback.is_some() {
            zend::catch_bailout(|| drop(callback));
        }
    }

    pub fn park(self: &Rc<Self>) -> Result<String, DriverError> {
        self.buffer_pending_rows()?;
        self.with_connection(|_| Ok(()))?;
        if !self.in_transaction() {
            return Err(DriverError::new(
                NO_ACTIVE_TRANSACTION,
                FATAL_ERROR,
                "there is no open transaction to park",
            ));
        }
        let connection = self
            .take_connection(ConnectionState::Closed("parked"))
            .ok_or_else(|| self.build_no_connection_error())?;
        wait::block_on(connection.park()).map_err(|park_error| {
            self.state
                .replace(ConnectionState::Attached(park_error.connection));
            active_handles::add(self.clone());
            self.handle_error(&park_error.error, None)
        })
    }

    /// Calls `callback` with the attached connection, if any, without borrowing one.
    pub fn peek_connection<R>(&self, callback: impl FnOnce(&Connection) -> R) -> Option<R> {
        match &*self.state.borrow() {
            ConnectionState::Attached(connection) => Some(callback(connection)),
            _ => None,
        }
    }

    /// Uses the connection, borrowing one if detached. `callback` must not call into PHP.
    pub fn with_connection<R>(
        self: &Rc<Self>,
        callback: impl FnOnce(&mut Connection) -> Result<R, Error>,
    ) -> Result<R, DriverError> {
        if matches!(*self.state.borrow(), ConnectionState::Detached)
            && !self.is_running_callback.get()
        {
            self.reattach_connection()?;
        }
        self.record_use();
        self.with_attached_connection(None, callback)
    }

    /// Returns the backend's pid, and keeps that backend until the release.
    pub fn pin_backend(self: &Rc<Self>) -> Result<i32, DriverError> {
        self.with_connection(|connection| wait::block_on(connection.pin_backend()))
    }

    /// Marks the running fiber as the last user, unless a request is suspended in a callback.
    pub fn record_use(&self) {
        if !self.is_running_callback.get() {
            self.fiber_owners.record_use(self.in_transaction());
        }
    }

    /// Uses the connection of the request in progress. `callback` must not call into PHP.
    pub fn with_attached_connection<R>(
        &self,
        sql: Option<&Sql>,
        callback: impl FnOnce(&mut Connection) -> Result<R, Error>,
    ) -> Result<R, DriverError> {
        let result = match &mut *self.state.borrow_mut() {
            ConnectionState::Attached(connection) => Some(callback(connection)),
            _ => None,
        };
        result
            .ok_or_else(|| self.build_no_connection_error())?
            .map_err(|error| self.handle_error(&error, sql))
    }

    #[cold]
    fn build_no_connection_error(&self) -> DriverError {
        let close_reason = match *self.state.borrow() {
            ConnectionState::Closed(close_reason) => close_reason,
            ConnectionState::Detached => "released in the middle of a request",
            _ => return DriverError::general("no connection to the server"),
        };
        DriverError::new(
            CONNECTION_DOES_NOT_EXIST,
            FATAL_ERROR,
            format!("this PDO's connection was {close_reason}"),
        )
    }

    #[cold]
    fn handle_error(&self, error: &Error, sql: Option<&Sql>) -> DriverError {
        let info = convert_error(
            error,
            sql.map(Sql::as_bytes),
            &self.client_encoding(),
            self.message_format.get(),
        );
        if self.peek_connection(Connection::is_lost) == Some(true) {
            self.replace_state(ConnectionState::Lost);
        }
        DriverError::Unreported(info)
    }

    fn client_encoding(&self) -> String {
        let name = self.peek_connection(|connection| {
            connection.parameter("client_encoding").map(str::to_owned)
        });
        name.flatten().unwrap_or_default()
    }

    /// Lets an unfinished statement read its remaining rows, so that another request can follow.
    fn buffer_pending_rows(&self) -> Result<(), DriverError> {
        if self.is_running_callback.get() {
            return Err(DriverError::general(
                "another command is already in progress",
            ));
        }
        if let Some(statement) = self.take_row_stream() {
            statement.buffer_rows();
        }
        Ok(())
    }

    fn take_row_stream(&self) -> Option<Rc<dyn RowStream>> {
        self.row_stream.take()?.upgrade()
    }

    pub fn send(self: &Rc<Self>, request: Request) -> Result<(), DriverError> {
        log::forward_warnings();
        self.buffer_pending_rows()?;
        self.with_connection(|connection| connection.send(request))
    }

    /// Reads pending asynchronous messages, such as notifications.
    pub fn poll(self: &Rc<Self>) -> Result<(), DriverError> {
        self.buffer_pending_rows()?;
        self.with_connection(|_| Ok(()))?;
        self.receive(None, |_| ControlFlow::Continue(())).map(drop)
    }

    /// Passes the request's events to `on_event`, which must not call into PHP. Returns true at the
    /// end of the request, and false if `on_event` breaks. Notices go to the notice callback,
    /// unless `sql` is `None`, which marks an internal request.
    pub fn receive(
        &self,
        sql: Option<&Sql>,
        mut on_event: impl FnMut(Event<'_>) -> ControlFlow<()>,
    ) -> Result<bool, DriverError> {
        loop {
            let progress = self.with_attached_connection(sql, |connection| {
                loop {
                    break Ok(match connection.next_event()? {
                        Event::Wait(interest) => {
                            ReceiveProgress::Wait(connection.poll_response(interest))
                        }
                        Event::Notice(notice) => ReceiveProgress::Notice(notice),
                        Event::Done => ReceiveProgress::Done,
                        event => match on_event(event) {
                            ControlFlow::Continue(()) => continue,
                            ControlFlow::Break(()) => ReceiveProgress::Paused,
                        },
                    });
                }
            })?;
            match progress {
                ReceiveProgress::Wait(interest) => drop(interest.block()),
                ReceiveProgress::Notice(notice) => sql
                    .into_iter()
                    .for_each(|sql| self.deliver_notice(&notice, sql)),
                ReceiveProgress::Paused => return Ok(false),
                ReceiveProgress::Done => return Ok(true),
            }
        }
    }

    /// The text of `diagnostic`, without the final newline. `sql` is for the `LINE` excerpt.
    pub fn format_diagnostic(&self, diagnostic: &Diagnostic, sql: &Sql) -> Vec<u8> {
        diagnostic.format_message(
            Some(sql.as_bytes()),
            &self.client_encoding(),
            self.message_format.get(),
        )
    }

    pub fn deliver_notice(&self, notice: &Diagnostic, sql: &Sql) {
        if let Some(queue) = &mut *self.notice_queue.borrow_mut() {
            queue.push(self.format_diagnostic(notice, sql));
        }
        let callback = self
            .notice_callback
            .borrow()
            .as_ref()
            .map(Zval::shallow_clone);
        if let Some(callback) = callback {
            let mut text = self.format_diagnostic(notice, sql);
            text.push(b'\n');
            self.with_reentrancy_guard(|| {
                value::call(None, &callback, [value::string(text)]).map(drop)
            });
        }
    }

    /// Runs PHP code in the middle of a request.
    pub fn with_reentrancy_guard<R>(&self, callback: impl FnOnce() -> R) -> R {
        struct RestoreFlag<'a>(&'a Cell<bool>, bool);

        impl Drop for RestoreFlag<'_> {
            fn drop(&mut self) {
                self.0.set(self.1);
            }
        }

        let _restore = RestoreFlag(
            &self.is_running_callback,
            self.is_running_callback.replace(true),
        );
        zend::catch_bailout(callback)
    }

    /// Runs the application's own SQL, and closes large objects if it ends the transaction.
    pub fn with_transaction_tracking<R>(
        &self,
        callback: impl FnOnce() -> Result<R, DriverError>,
    ) -> Result<R, DriverError> {
        let has_large_objects = !self.large_objects.borrow().is_empty() && self.in_transaction();
        let result = callback();
        if has_large_objects && !self.in_transaction() {
            self.close_large_objects();
        }
        result
    }

    fn close_large_objects(&self) {
        self.large_objects
            .take()
            .iter()
            .rev()
            .for_each(StreamCloser::close);
    }

    pub fn transaction_status(&self) -> Option<TransactionStatus> {
        self.peek_connection(Connection::status)
    }

    /// True on a lost connection too, as in pdo_pgsql: `commit()` must report the loss.
    pub fn in_transaction(&self) -> bool {
        match &*self.state.borrow() {
            ConnectionState::Attached(connection) => connection.status() != TransactionStatus::Idle,
            ConnectionState::Lost => true,
            ConnectionState::Detached | ConnectionState::Closed(_) => false,
        }
    }

    pub fn is_lost(&self) -> bool {
        matches!(*self.state.borrow(), ConnectionState::Lost)
    }

    pub fn borrow_id(&self) -> u64 {
        self.borrow_id.get()
    }

    pub fn generate_cursor_name(&self) -> String {
        self.cursor_count.update(|count| count.wrapping_add(1));
        format!("pdo_crsr_{:08x}", self.cursor_count.get())
    }
}

impl ActiveHandle for Handle {
    fn is_used_by_other_fiber(&self) -> bool {
        self.fiber_owners.has_other_fiber(self.in_transaction())
    }

    fn remove_fiber(&self, ended: FiberId) {
        self.fiber_owners.remove(ended);
    }

    fn holds_slot_in(&self, pool: &Pool) -> bool {
        self.peek_connection(Connection::holds_slot) == Some(true) && self.pool.is_same_pool(pool)
    }

    fn detach_connection(&self) {
        active_handles::release_connection(self.take_connection(ConnectionState::Detached));
    }

    fn reclaim_connection(&self) {
        std::mem::forget((
            self.notice_callback.take(),
            self.large_objects.take(),
            self.row_stream.take(),
        ));
        self.is_running_callback.set(false);
        if let Some(connection) = self.replace_state(ConnectionState::Detached) {
            connection.reclaim();
        }
    }
}
