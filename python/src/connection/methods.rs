//! The Python methods of `BaseConnection`.

use std::sync::atomic::{AtomicBool, Ordering};

use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict, PyString};
use pyo3::{PyTraverseError, PyVisit, intern};
use rpool_core::{Request, SessionCapture, Sql, TransactionStatus};
use tokio::sync::Semaphore;

use super::command::{AfterCommand, Drain};
use super::listen::Listen;
use super::raw_query::RawQuery;
use super::session_capture::{Capture, SessionSnapshot};
use super::slot::ConnectionSlot;
use crate::errors::{self, ProgrammingError};
use crate::mutex::StateMutex;
use crate::values::adapters::InheritedAdapters;
use crate::values::is_truthy;
use crate::values::settings::Settings;
use crate::wait::{Deadline, IoMode};

use super::{BaseConnection, ConnectionDefaults, State};

#[pymethods]
impl BaseConnection {
    #[new]
    #[pyo3(signature = (*_args, **_kwargs))]
    fn new(py: Python<'_>, _args: &Bound<'_, PyAny>, _kwargs: Option<&Bound<'_, PyDict>>) -> Self {
        let defaults = ConnectionDefaults {
            io_mode: IoMode::default(),
            autocommit: false,
            row_factory: py.None(),
            cursor_factory: py.None(),
            adapters: InheritedAdapters::new(py.None()),
            source: py.None(),
            call_site: None,
        };
        let state = State {
            defaults,
            settings: Settings::standard(),
            begin: Sql::begin().clone(),
            cancel_handle: None,

            waker: None,
            transfer: None,
            controlled_by: None,
            parked: false,
            pipeline: None,
            outlives_block: false,
        };
        Self {
            slot: ConnectionSlot::new(),
            has_notify_handlers: AtomicBool::new(false),
            was_lost: AtomicBool::new(false),
            has_pipeline: AtomicBool::new(false),
            needs_sync: AtomicBool::new(false),
            job_semaphore: Semaphore::new(1),
            state: StateMutex::new(state),
        }
    }

    /// A subclass may pass a `row_factory`, which then replaces the pool's.
    #[pyo3(signature = (*, row_factory = None))]
    fn __init__(&self, row_factory: Option<Py<PyAny>>) {
        if let Some(row_factory) = row_factory {
            self.set_row_factory(row_factory);
        }
    }

    /// Creates a cursor. With a `name`, it is a server-side cursor.
    #[pyo3(signature = (name = "", *, binary = false, row_factory = None, scrollable = None, withhold = false))]
    fn cursor<'py>(
        slf: &Bound<'py, Self>,
        name: &str,
        #[pyo3(from_py_with = is_truthy)] binary: bool,
        row_factory: Option<Bound<'py, PyAny>>,
        scrollable: Option<bool>,
        withhold: bool,
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = slf.py();
        if slf.get().is_released() {
            return Err(errors::build_connection_closed_error());
        }
        let factory = || slf.get().get_cursor_factory(py).into_bound(py);
        let cursor = match row_factory {
            _ if !name.is_empty() => slf.call_method1(
                intern!(py, "_create_server_cursor"),
                (name, row_factory, scrollable, withhold),
            ),
            None => factory().call1((slf,)),
            Some(row_factory) => factory().call(
                (slf,),
                Some(&[(intern!(py, "row_factory"), row_factory)].into_py_dict(py)?),
            ),
        }?;
        if binary {
            cursor.setattr(intern!(py, "format"), true)?;
        }
        Ok(cursor)
    }

    /// Executes a query on a new cursor, and returns the cursor.
    #[pyo3(signature = (query, params = None, *, prepare = None, binary = false))]
    fn execute(
        slf: &Bound<'_, Self>,
        query: &Bound<'_, PyAny>,
        params: Option<&Bound<'_, PyAny>>,
        prepare: Option<bool>,
        #[pyo3(from_py_with = is_truthy)] binary: bool,
    ) -> PyResult<Py<PyAny>> {
        let py = slf.py();
        let cursor = match Self::cursor(slf, "", binary, None, None, false) {
            Ok(cursor) => cursor,
            Err(error) => return slf.get().io_mode().return_ready(py, Err(error)),
        };
        let name = intern!(py, "execute");
        // A subclass's `execute` may not accept `prepare`.
        let is_native = || -> PyResult<_> {
            let native = imported!(py, "rpool._cursor", "NATIVE_EXECUTE")?;
            Ok(cursor.get_type().getattr(name)?.is(native))
        };
        let result = match prepare {
            Some(prepare) if is_native()? => {
                let keywords = [(intern!(py, "prepare"), prepare)].into_py_dict(py)?;
                cursor.call_method(name, (query, params), Some(&keywords))
            }
            _ => cursor.call_method1(name, (query, params)),
        };
        result.map(Bound::unbind)
    }

    /// Commits the transaction, if there is one. If it has failed, this raises.
    pub(super) fn commit(slf: &Bound<'_, Self>) -> PyResult<Py<PyAny>> {
        Self::end_transaction(slf, "commit", Request::Commit)
    }

    /// Rolls back the transaction, if there is one.
    fn rollback(slf: &Bound<'_, Self>) -> PyResult<Py<PyAny>> {
        Self::end_transaction(slf, "rollback", Request::Rollback)
    }

    /// Releases the connection to its pool. What was not committed is rolled back.
    fn close(slf: &Bound<'_, Self>) -> PyResult<Py<PyAny>> {
        let py = slf.py();
        if slf.get().state.with(|state| state.outlives_block) {
            let pool = slf.getattr(intern!(py, "_pool"))?;
            if !pool.is_none() {
                return pool
                    .call_method1(intern!(py, "_close_connection"), (slf,))
                    .map(Bound::unbind);
            }
        }
        slf.get().release();
        slf.get()
            .io_mode()
            .return_ready(slf.py(), Ok(slf.py().None()))
    }

    /// Releases the connection, which the pool then closes. It is never a coroutine.
    fn retire(&self) {
        if let Some(core) = self.detach() {
            core.retire();
        }
        self.release();
    }

    /// Cancels the running query, from any thread or task. It does not wait.
    fn cancel(&self) {
        if let Some(cancel_handle) = self.state.with(|state| state.cancel_handle.clone()) {
            cancel_handle.cancel();
        }
    }

    fn __enter__(slf: Bound<'_, Self>) -> PyResult<Bound<'_, Self>> {
        slf.get()
            .io_mode()
            .require(IoMode::Blocking, "with")
            .map(|()| slf)
    }

    #[pyo3(signature = (_kind, error, _traceback, /))]
    fn __exit__(
        slf: &Bound<'_, Self>,
        _kind: &Bound<'_, PyAny>,
        error: &Bound<'_, PyAny>,
        _traceback: &Bound<'_, PyAny>,
    ) -> PyResult<Py<PyAny>> {
        Self::exit_block(slf, error)
    }

    fn __aenter__(slf: &Bound<'_, Self>) -> PyResult<Py<PyAny>> {
        slf.get().io_mode().require(IoMode::Async, "with")?;
        IoMode::Async.return_ready(slf.py(), Ok(slf.clone().into_any().unbind()))
    }

    #[pyo3(signature = (_kind, error, _traceback, /))]
    fn __aexit__(
        slf: &Bound<'_, Self>,
        _kind: &Bound<'_, PyAny>,
        error: &Bound<'_, PyAny>,
        _traceback: &Bound<'_, PyAny>,
    ) -> PyResult<Py<PyAny>> {
        Self::exit_block(slf, error)
    }

    /// Whether it has been released, or is broken.
    #[getter]
    fn closed(&self) -> bool {
        self.is_released() || self.broken()
    }

    /// Whether the server or the network has closed the connection.
    #[getter]
    fn broken(&self) -> bool {
        self.try_with_core(|core| core.is_lost())
            .unwrap_or_else(|| self.was_lost.load(Ordering::Relaxed))
    }

    #[getter]
    fn get_autocommit(&self) -> bool {
        self.with_defaults(|defaults| defaults.autocommit)
    }

    #[setter]
    fn set_autocommit(&self, value: &Bound<'_, PyAny>) -> PyResult<()> {
        self._check_idle("autocommit")?;
        let value = value.is_truthy()?;
        self.state.with(|state| state.defaults.autocommit = value);
        Ok(())
    }

    #[getter]
    fn get_row_factory(&self, py: Python<'_>) -> Py<PyAny> {
        self.with_defaults(|defaults| defaults.row_factory.clone_ref(py))
    }

    #[setter]
    fn set_row_factory(&self, value: Py<PyAny>) {
        self.state
            .set(|state| &mut state.defaults.row_factory, value);
    }

    #[getter]
    fn get_cursor_factory(&self, py: Python<'_>) -> Py<PyAny> {
        self.with_defaults(|defaults| defaults.cursor_factory.clone_ref(py))
    }

    #[setter]
    fn set_cursor_factory(&self, value: Py<PyAny>) {
        self.state
            .set(|state| &mut state.defaults.cursor_factory, value);
    }

    /// This connection's own conversions. They start as a copy of the pool's, or of those assigned.
    #[getter]
    fn get_adapters(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        let owned = self
            .with_defaults(|defaults| defaults.adapters.clone_ref(py))
            .into_owned(py)?;
        self.state
            .set(|state| &mut state.defaults.adapters, owned.clone_ref(py));
        Ok(owned.get_map(py))
    }

    #[setter]
    fn set_adapters(&self, value: Py<PyAny>) {
        self.state.set(
            |state| &mut state.defaults.adapters,
            InheritedAdapters::new(value),
        );
    }

    #[getter(_controlled_by)]
    pub(super) fn get_controlled_by(&self, py: Python<'_>) -> Option<Py<PyString>> {
        self.state.with(|state| {
            state
                .controlled_by
                .as_ref()
                .map(|owner| owner.clone_ref(py))
        })
    }

    #[setter(_controlled_by)]
    fn set_controlled_by(&self, value: Option<Py<PyString>>) {
        self.state.set(|state| &mut state.controlled_by, value);
    }

    #[getter(_pipeline)]
    fn get_pipeline_attribute(&self, py: Python<'_>) -> Option<Py<PyAny>> {
        self.get_pipeline(py)
    }

    #[setter(_pipeline)]
    fn set_pipeline_attribute(&self, value: Option<Py<PyAny>>) {
        self.has_pipeline.store(value.is_some(), Ordering::Relaxed);
        self.state.set(|state| &mut state.pipeline, value);
    }

    #[getter]
    fn _is_released(&self) -> bool {
        self.is_released()
    }

    #[getter]
    fn _parked(&self) -> bool {
        self.state.with(|state| state.parked)
    }

    /// The value of `TransactionStatus`.
    #[getter]
    fn _status(&self) -> u8 {
        let status = self.try_with_core(|core| match core.status() {
            _ if core.is_lost() => 4,
            _ if core.is_busy() || self.needs_sync() => 1,
            TransactionStatus::Idle => 0,
            TransactionStatus::Open => 2,
            TransactionStatus::Failed => 3,
        });
        status.unwrap_or(if self.is_released() { 4 } else { 1 })
    }

    #[getter]
    fn _backend_pid(&self, py: Python<'_>) -> PyResult<i32> {
        if self.is_released() {
            return Err(errors::build_connection_closed_error());
        }
        // The cancel handle follows a move, and is readable while another thread has the connection.
        match self
            .state
            .with(|state| state.cancel_handle.as_ref()?.backend_pid())
        {
            Some(pid) => Ok(pid),
            // The connection was revoked, and an event loop cannot wait for the next here.
            None if !self.io_mode().releases_gil() => Ok(0),
            None => self
                .try_with_core(|core| py.detach(|| rpool_core::wait::block_on(core.pin_backend())))
                .unwrap_or(Ok(0))
                .map_err(|error| errors::convert_error(py, error)),
        }
    }

    /// The host, port, database, user, server version and whether TLS is in use.
    fn _get_identity(&self) -> PyResult<(String, u16, String, String, u32, bool)> {
        self.with_core(|core| {
            let (endpoint, config) = (core.endpoint(), core.pool().config());
            (
                endpoint.host.clone(),
                endpoint.port,
                config.dbname().to_owned(),
                config.user().to_owned(),
                core.server_version(),
                endpoint.tls,
            )
        })
    }

    #[getter]
    fn _source(&self, py: Python<'_>) -> Py<PyAny> {
        self.with_defaults(|defaults| defaults.source.clone_ref(py))
    }

    #[getter]
    fn _physical_id(&self) -> PyResult<u64> {
        self.with_core(|core| core.physical_id())
    }

    /// The socket's descriptor, which becomes readable when a notification arrives.
    fn fileno(&self, py: Python<'_>) -> PyResult<i32> {
        self.with_core(rpool_core::Connection::expose_socket)?
            .map_err(|error| errors::convert_error(py, error))
    }

    /// As `close`, but never a coroutine.
    fn _release(&self) {
        self.release();
    }

    fn _outlive_blocks(&self) {
        self.state.with(|state| state.outlives_block = true);
    }

    /// Blocks, also on an asynchronous connection, as libpq's `PQexec` does.
    fn _run_raw_query(slf: &Bound<'_, Self>, sql: &[u8]) -> PyResult<Py<PyAny>> {
        let job = Sql::new(sql)
            .map(|sql| RawQuery::new(slf.clone().unbind(), sql))
            .map_err(|error| errors::convert_error(slf.py(), error));
        IoMode::Blocking.run(slf.py(), job)
    }

    /// The next notification that has arrived, or `None`. It is never a coroutine.
    fn _poll_notify(slf: &Bound<'_, Self>) -> PyResult<Py<PyAny>> {
        let job = Listen::new(slf.clone().unbind(), Deadline::after(Some(0.0)));
        IoMode::Blocking.run(slf.py(), Ok(job))
    }

    fn _get_parameter(&self, name: &str) -> PyResult<Option<String>> {
        self.with_core(|core| core.parameter(name).map(str::to_owned))
    }

    fn _check_idle(&self, setting: &str) -> PyResult<()> {
        let (status, lost) = self.with_core(|core| (core.status(), core.is_lost()))?;
        if (status == TransactionStatus::Idle && !self.needs_sync()) || lost {
            return Ok(());
        }
        Err(ProgrammingError::new_err(format!(
            "can't change '{setting}' now: the connection is in a transaction"
        )))
    }

    fn _set_begin(&self, py: Python<'_>, sql: &str) -> PyResult<()> {
        let sql = self.settings().encode_sql(py, sql.as_bytes())?;
        self.state.with(|state| state.begin = sql);
        Ok(())
    }

    /// `requests` has the SQL and the command tags of each request that created the state.
    fn _capture_session(
        slf: &Bound<'_, Self>,
        requests: Vec<(String, Vec<String>)>,
    ) -> PyResult<Py<PyAny>> {
        let (py, this) = (slf.py(), slf.get());
        let job = requests
            .into_iter()
            .map(|(sql, tags)| Ok((this.settings().encode_sql(py, sql.as_bytes())?, tags)))
            .collect::<PyResult<_>>()
            .map(|requests| Capture::new(slf.clone().unbind(), SessionCapture::new(requests)));
        this.io_mode().run(py, job)
    }

    /// Waits for the replay, as the next statement's values are converted under its settings.
    fn _restore_session(slf: &Bound<'_, Self>, snapshot: &SessionSnapshot) -> PyResult<Py<PyAny>> {
        let (py, this, snapshot) = (slf.py(), slf.get(), &snapshot.0);
        if let Err(error) = this.with_core(|core| core.replay_settings(&snapshot.settings))? {
            return Err(this.settings().convert_error(py, error, None));
        }
        match snapshot.script.clone() {
            Some(sql) => {
                Self::run_command(slf, Ok(Request::Script(sql)), AfterCommand::KeepConnection)
            }
            None => Self::_drain(slf, None),
        }
    }

    fn _abort_transfer(&self) {
        self.abort_transfer(None);
    }

    fn _set_has_notify_handlers(&self, value: bool) {
        self.has_notify_handlers.store(value, Ordering::Relaxed);
    }

    fn _begin(slf: &Bound<'_, Self>) -> PyResult<Py<PyAny>> {
        if let Some(result) = Self::call_after_sync(slf, ("_begin",)) {
            return result;
        }
        let begin = slf.get().state.with(|state| state.begin.clone());
        Self::run_command(slf, Ok(Request::Begin(begin)), AfterCommand::KeepConnection)
    }

    /// Executes `sql` without an implicit BEGIN, and discards its results.
    fn _run_command(slf: &Bound<'_, Self>, sql: &str) -> PyResult<Py<PyAny>> {
        if let Some(result) = Self::call_after_sync(slf, ("_run_command", sql)) {
            return result;
        }
        let sql = slf.get().settings().encode_sql(slf.py(), sql.as_bytes());
        Self::run_command(slf, sql.map(Request::Script), AfterCommand::KeepConnection)
    }

    /// Drains an interrupted request, so that the transaction status is known.
    #[pyo3(signature = (timeout = None))]
    fn _drain(slf: &Bound<'_, Self>, timeout: Option<f64>) -> PyResult<Py<PyAny>> {
        if let Some(result) = Self::call_after_sync(slf, ("_drain", timeout)) {
            return result;
        }
        let job = Drain::new(slf.clone().unbind(), Deadline::after(timeout));
        slf.get().io_mode().run(slf.py(), Ok(job))
    }

    fn _wait_for_notify(slf: &Bound<'_, Self>, timeout: Option<f64>) -> PyResult<Py<PyAny>> {
        if let Some(result) = Self::call_after_sync(slf, ("_wait_for_notify", timeout)) {
            return result;
        }
        let job = Listen::new(slf.clone().unbind(), Deadline::after(timeout));
        slf.get().io_mode().run(slf.py(), Ok(job))
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.state.traverse(|state| state.defaults.traverse(visit))
    }
}
