//! A borrowed connection. `rpool.Connection` and `rpool.AsyncConnection` extend it.

pub mod acquire;
mod command;
mod listen;
pub mod lock;
mod methods;
pub mod raw_query;
pub mod session_capture;
mod slot;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Waker;

use pyo3::call::PyCallArgs;
use pyo3::exceptions::{PyException, PyResourceWarning};
use pyo3::prelude::*;
use pyo3::types::PyString;
use pyo3::{PyTraverseError, PyVisit, intern};
use rpool_core::{
    CallSite, CancelHandle, Connection, Diagnostic, Event, Interest, Request, Sql,
    TransactionStatus,
};
use tokio::sync::Semaphore;

use self::command::{AfterCommand, Command};
use self::slot::{ConnectionSlot, Contention};
use crate::cpython;
use crate::errors::ProgrammingError;
use crate::mutex::StateMutex;
use crate::values::adapters::InheritedAdapters;
use crate::values::settings::Settings;
use crate::wait::{Dispatcher, IoMode};

/// Bounds the time that an aborted transfer spends on a response that is still arriving.
const MAX_DISCARDED_EVENTS: usize = 64;

/// A connection's initial attributes, from its pool and the arguments of `borrow`.
pub struct ConnectionDefaults {
    pub io_mode: IoMode,
    pub autocommit: bool,
    pub row_factory: Py<PyAny>,
    pub cursor_factory: Py<PyAny>,
    pub adapters: InheritedAdapters,
    /// The pool's connection string and overrides, for `connection.info`.
    pub source: Py<PyAny>,
    pub call_site: Option<CallSite>,
}

impl ConnectionDefaults {
    pub fn clone_for_borrower(&self, py: Python<'_>) -> Self {
        Self {
            io_mode: self.io_mode,
            autocommit: self.autocommit,
            row_factory: self.row_factory.clone_ref(py),
            cursor_factory: self.cursor_factory.clone_ref(py),
            adapters: self.adapters.inherit(py),
            source: self.source.clone_ref(py),
            call_site: None,
        }
    }

    pub fn traverse(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.row_factory)?;
        visit.call(&self.cursor_factory)?;
        self.adapters.traverse(&visit)
    }
}

struct State {
    defaults: ConnectionDefaults,
    settings: Arc<Settings>,
    begin: Sql,
    cancel_handle: Option<CancelHandle>,

    /// Wakes the job that waits on the socket, when the connection is released.
    waker: Option<Waker>,
    transfer: Option<u64>,
    /// The block that owns the transaction, within which `commit()` and `rollback()` raise.
    controlled_by: Option<Py<PyString>>,
    parked: bool,
    /// The `pipeline()` block that is open.
    pipeline: Option<Py<PyAny>>,
    /// A `with` block ends the transaction but does not release, as for psycopg_pool's connections.
    outlives_block: bool,
}

#[pyclass(frozen, subclass, module = "rpool._rpool")]
pub struct BaseConnection {
    slot: ConnectionSlot,
    has_notify_handlers: AtomicBool,
    /// The connection was broken when it was released.
    was_lost: AtomicBool,
    has_pipeline: AtomicBool,
    /// The pipeline has statements that no Sync has followed yet.
    needs_sync: AtomicBool,
    job_semaphore: Semaphore,
    state: StateMutex<State>,
}

impl Dispatcher for BaseConnection {
    fn dispatch(&self, interest: Interest) -> Option<Interest> {
        self.try_with_core(|core| {
            let interest = core.dispatch().unwrap_or(interest);
            core.poll_response(interest)
        })
    }
}

impl BaseConnection {
    pub fn attach(&self, py: Python<'_>, mut core: Connection, mut defaults: ConnectionDefaults) {
        let (settings, cancel_handle) = (Settings::for_connection(&core), core.cancel_handle());
        let _previous_defaults = self.state.with(|state| {
            (state.settings, state.cancel_handle) = (settings, Some(cancel_handle));
            // What a subclass's `__init__` has set takes precedence.
            for (own, default) in [
                (&mut state.defaults.row_factory, &mut defaults.row_factory),
                (
                    &mut state.defaults.cursor_factory,
                    &mut defaults.cursor_factory,
                ),
            ] {
                if !own.is_none(py) {
                    std::mem::swap(own, default);
                }
            }
            std::mem::replace(&mut state.defaults, defaults)
        });
        self.slot.mark_borrowed();
        self.reattach(core);
    }

    pub fn detach(&self) -> Option<Connection> {
        self.slot.lock(Contention::Wait)?.take()
    }

    pub fn reattach(&self, core: Connection) {
        if let Some(mut guard) = self
            .slot
            .lock(Contention::Wait)
            .filter(|_| !self.is_released())
        {
            *guard = Some(core);
        }
    }

    pub fn is_released(&self) -> bool {
        self.slot.is_released()
    }

    #[inline]
    pub fn with_core<R>(&self, callback: impl FnOnce(&mut Connection) -> R) -> PyResult<R> {
        self.slot.run(callback)
    }

    /// Calls `callback` with the core's connection, unless it is released or a job is running.
    /// `callback` must run no Python code.
    fn try_with_core<R>(&self, callback: impl FnOnce(&mut Connection) -> R) -> Option<R> {
        self.slot.lock(Contention::Skip)?.as_mut().map(callback)
    }

    pub fn release(&self) {
        let core = self.slot.release();
        if core.as_ref().is_some_and(Connection::is_lost) {
            self.was_lost.store(true, Ordering::Relaxed);
        }
        match core {
            // Dropping it writes the reset to the socket.
            Some(core) if self.io_mode().releases_gil() => {
                Python::attach(|py| py.detach(|| drop(core)));
            }
            core => drop(core),
        }
        if let Some(waker) = self.state.with(|state| state.waker.take()) {
            waker.wake();
        }
    }

    pub fn mark_parked(&self) {
        self.state.with(|state| state.parked = true);
        self.release();
    }

    pub fn belongs_to(&self, pool: &rpool_core::Pool) -> bool {
        self.try_with_core(|core| core.pool().is_same_pool(pool))
            .unwrap_or(true)
    }

    /// In a forked child, the job lock may be held by a thread that no longer exists.
    pub fn check_process(&self) -> PyResult<()> {
        match self.slot.process.is_current() {
            true => Ok(()),
            false => Err(ProgrammingError::new_err(
                "this connection belongs to the parent process: borrow another after a fork",
            )),
        }
    }

    pub fn interrupt(&self) {
        if let Some(mut guard) = self.slot.lock(Contention::Wait)
            && let Some(core) = guard.as_mut().filter(|core| core.is_busy())
        {
            core.interrupt();
        }
    }

    pub fn wake_on_release(&self, waker: &Waker) {
        self.state.with(|state| state.waker = Some(waker.clone()));
    }

    /// Clears the job's waker, and reloads the settings if its statement changed them.
    pub fn finish_wait(&self, core: &Connection) {
        self.state.with(|state| {
            state.waker = None;
            if state.settings.epoch != core.settings_epoch() {
                state.settings = Settings::for_connection(core);
            }
        });
    }

    pub fn settings(&self) -> Arc<Settings> {
        self.state.with(|state| state.settings.clone())
    }

    pub fn with_defaults<R>(&self, read: impl FnOnce(&ConnectionDefaults) -> R) -> R {
        self.state.with(|state| read(&state.defaults))
    }

    pub fn io_mode(&self) -> IoMode {
        self.with_defaults(|defaults| defaults.io_mode)
    }

    /// The BEGIN to send before a statement outside a transaction. `None` in autocommit mode.
    pub fn implicit_begin(&self) -> Option<Sql> {
        self.state
            .with(|state| (!state.defaults.autocommit).then(|| state.begin.clone()))
    }

    #[inline]
    pub fn get_pipeline(&self, py: Python<'_>) -> Option<Py<PyAny>> {
        if !self.has_pipeline.load(Ordering::Relaxed) {
            return None;
        }
        self.state
            .with(|state| Some(state.pipeline.as_ref()?.clone_ref(py)))
    }

    pub fn set_needs_sync(&self, value: bool) {
        self.needs_sync.store(value, Ordering::Relaxed);
    }

    fn needs_sync(&self) -> bool {
        self.needs_sync.load(Ordering::Relaxed)
    }

    /// If the pipeline needs a Sync, sends it, and then calls a native method. `call` has the
    /// method's name and arguments.
    #[inline]
    fn call_after_sync<'py>(
        slf: &Bound<'py, Self>,
        call: impl PyCallArgs<'py>,
    ) -> Option<PyResult<Py<PyAny>>> {
        let (py, this) = (slf.py(), slf.get());
        let pipeline = this
            .get_pipeline(py)
            .filter(|_| this.needs_sync())?
            .into_bound(py);
        Some(
            pipeline
                .call_method1(intern!(py, "_call_after_sync"), call)
                .map(Bound::unbind),
        )
    }

    pub fn transfer_id(&self) -> Option<u64> {
        self.state.with(|state| state.transfer)
    }

    pub fn set_transfer_id(&self, id: Option<u64>) {
        self.state.with(|state| state.transfer = id);
    }

    /// Cancels the transfer `id`, or any transfer in progress if `id` is `None`.
    pub fn abort_transfer(&self, id: Option<u64>) {
        let aborted = self.state.with(|state| {
            state
                .transfer
                .take_if(|running| id.is_none_or(|id| id == *running))
        });
        if aborted.is_some() {
            self.try_with_core(discard_received_events);
            self.interrupt();
        }
    }

    /// Calls the notice handlers, and the notification handlers if `between_requests` is set.
    #[inline]
    pub fn call_handlers(
        slf: &Bound<'_, Self>,
        notices: Vec<Diagnostic>,
        between_requests: bool,
    ) -> PyResult<()> {
        let (py, this) = (slf.py(), slf.get());
        for notice in notices {
            slf.call_method1(
                intern!(py, "_on_notice"),
                (this.settings().convert_diagnostic(py, &notice)?,),
            )?;
        }
        while between_requests
            && this.has_notify_handlers.load(Ordering::Relaxed)
            && let Some(notification) = this.try_with_core(Connection::take_notification).flatten()
        {
            slf.call_method1(
                intern!(py, "_on_notify"),
                (listen::build_notify(py, &notification, &this.settings())?,),
            )?;
        }
        Ok(())
    }

    fn run_command(
        slf: &Bound<'_, Self>,
        request: PyResult<Request>,
        after: AfterCommand,
    ) -> PyResult<Py<PyAny>> {
        let job = request.map(|request| Command::new(slf.clone().unbind(), request, after));
        slf.get().io_mode().run(slf.py(), job)
    }

    fn end_transaction(
        slf: &Bound<'_, Self>,
        method: &str,
        request: Request,
    ) -> PyResult<Py<PyAny>> {
        let request = slf.get().check_uncontrolled(slf.py(), method, request);
        if request.is_ok()
            && let Some(result) = Self::call_after_sync(slf, (method,))
        {
            return result;
        }
        Self::run_command(slf, request, AfterCommand::KeepConnection)
    }

    fn check_uncontrolled(
        &self,
        py: Python<'_>,
        method: &str,
        request: Request,
    ) -> PyResult<Request> {
        match self.get_controlled_by(py) {
            Some(owner) => Err(ProgrammingError::new_err(format!(
                "{method}() cannot be used within {owner}"
            ))),
            None => Ok(request),
        }
    }

    /// Commits, or rolls back if `error` is set, and releases.
    fn exit_block(slf: &Bound<'_, Self>, error: &Bound<'_, PyAny>) -> PyResult<Py<PyAny>> {
        let (py, this) = (slf.py(), slf.get());
        if error.is_none()
            && let Some(result) = Self::call_after_sync(slf, ("__exit__", error, error, error))
        {
            return result;
        }
        let is_busy =
            this.needs_sync() || this.try_with_core(|core| core.is_busy()).unwrap_or(true);
        let is_idle =
            !is_busy && this.try_with_core(|core| core.status()) == Some(TransactionStatus::Idle);
        // After Ctrl-C, a cancellation or a timeout, the server may never respond. The release
        // rolls back.
        let skips_rollback =
            !error.is_none() && (is_busy || !error.is_instance_of::<PyException>());
        if !skips_rollback && this.state.with(|state| state.outlives_block) {
            if this.is_released() || is_idle {
                return this.io_mode().return_ready(py, Ok(py.None()));
            }
            return match error.is_none() {
                true => Self::commit(slf),
                false => {
                    Self::run_command(slf, Ok(Request::Rollback), AfterCommand::KeepIgnoringErrors)
                }
            };
        }
        if this.is_released() || skips_rollback || is_idle {
            this.release();
            return this.io_mode().return_ready(py, Ok(py.None()));
        }
        if !error.is_none() {
            return Self::run_command(
                slf,
                Ok(Request::Rollback),
                AfterCommand::ReleaseIgnoringErrors,
            );
        }
        let commit = this.check_uncontrolled(py, "commit", Request::Commit);
        Self::run_command(
            slf,
            commit.inspect_err(|_| this.release()),
            AfterCommand::Release,
        )
    }
}

/// Ends a request whose response has already arrived, as a cancel request would cost the backend.
fn discard_received_events(core: &mut Connection) {
    for _ in 0..MAX_DISCARDED_EVENTS {
        if !core.is_busy()
            || matches!(
                core.next_event(),
                Err(_) | Ok(Event::Wait(_) | Event::CopyIn)
            )
        {
            return;
        }
    }
}

impl Drop for BaseConnection {
    fn drop(&mut self) {
        let Some(core) = self.detach().filter(|_| self.slot.process.is_current()) else {
            return;
        };
        core.reclaim();
        let call_site = self.state.get_mut().defaults.call_site.as_ref();
        let location = call_site.map_or(String::new(), |CallSite { file, line }| {
            format!(" at {file}:{line}")
        });
        cpython::warn_from_drop::<PyResourceWarning>(&format!(
            "a connection borrowed{location} was never released: use 'with' or close()"
        ));
    }
}
