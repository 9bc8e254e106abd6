//! A handle on one of the process's pools. `rpool.Pool` and `rpool.AsyncPool` extend it.

use std::sync::Arc;
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::PyDict;
use pyo3::{PyTraverseError, PyVisit, intern};
use rpool_core::config::{MAX_SIZE_WITHOUT_KEEPER, PasswordFunction, Source};
use rpool_core::{BorrowOptions, Pool, Stat, Stats, clock};

use crate::connection::acquire::{Acquire, Park};
use crate::connection::{BaseConnection, ConnectionDefaults};
use crate::errors::{self, PoolClosed, ProgrammingError};
use crate::future_job::FutureJob;
use crate::mutex::StateMutex;
use crate::values::adapters::InheritedAdapters;
use crate::wait::IoMode;
use crate::{call_site, functions, thread_exit};

struct OpenPool {
    pool: Pool,
    connection_class: Py<PyAny>,
    defaults: ConnectionDefaults,
}

#[derive(Default)]
struct State {
    io_mode: IoMode,
    open: Option<OpenPool>,
}

#[pyclass(frozen, subclass, module = "rpool._rpool")]
pub struct BasePool {
    state: StateMutex<State>,
}

impl BasePool {
    fn with_open_pool<R>(&self, callback: impl FnOnce(&mut OpenPool) -> R) -> PyResult<R> {
        self.state
            .with(|state| state.open.as_mut().map(callback))
            .ok_or_else(|| PoolClosed::new_err("the pool is closed"))
    }

    fn pool(&self) -> PyResult<Pool> {
        self.with_open_pool(|open| open.pool.clone())
    }

    fn io_mode(&self) -> IoMode {
        self.state.with(|state| state.io_mode)
    }

    fn prepare_borrow(&self, py: Python<'_>) -> PyResult<(Pool, Py<PyAny>, ConnectionDefaults)> {
        let (pool, class, mut defaults) = self.with_open_pool(|open| {
            (
                open.pool.clone(),
                open.connection_class.clone_ref(py),
                open.defaults.clone_for_borrower(py),
            )
        })?;
        defaults.call_site = call_site::find_call_site(py)?;
        Ok((pool, class, defaults))
    }

    fn check_ownership(&self, connection: &BaseConnection) -> PyResult<()> {
        match self.pool() {
            Ok(pool) if !connection.belongs_to(&pool) => Err(ProgrammingError::new_err(
                "the connection was borrowed from another pool",
            )),
            _ => Ok(()),
        }
    }
}

fn wrap_password_function(identity: u64, function: Py<PyAny>) -> PasswordFunction {
    let call = move || {
        thread_exit::protect_current_thread();
        let password = Python::try_attach(|py| {
            let password = function.call0(py).and_then(|password| password.extract(py));
            password.map_err(|error: PyErr| error.to_string())
        });
        password.unwrap_or_else(|| Err("the interpreter is exiting".to_owned()))
    };
    PasswordFunction {
        identity,
        call: Arc::new(call),
    }
}

#[pymethods]
impl BasePool {
    #[new]
    #[pyo3(signature = (*_args, **_kwargs))]
    fn new(_args: &Bound<'_, PyAny>, _kwargs: Option<&Bound<'_, PyDict>>) -> Self {
        Self {
            state: StateMutex::default(),
        }
    }

    /// `source` is the connection string and its overrides. `kind` is "shared", "exclusive" or
    /// "unlimited". `factories` are the connection class, the cursor factory, the row factory and
    /// the adapters.
    fn _open(
        &self,
        source: Bound<'_, PyAny>,
        kind: &str,
        password: Option<(u64, Py<PyAny>)>,
        autocommit: bool,
        factories: [Py<PyAny>; 4],
    ) -> PyResult<()> {
        let (py, connection_source) = (source.py(), source.clone().unbind());
        let (conninfo, options): (String, Vec<(String, String)>) = source.extract()?;
        let max_size = if kind == "unlimited" { kind } else { "" };
        let overrides: Vec<_> = options
            .iter()
            .map(|(name, value)| (&**name, &**value))
            .collect();
        let source = Source {
            conninfo: &conninfo,
            overrides: &overrides,
            defaults: &[
                ("client_encoding", "UTF8"),
                (MAX_SIZE_WITHOUT_KEEPER, max_size),
            ],
            password: password
                .map(|(identity, function)| wrap_password_function(identity, function)),
            ..Source::default()
        };
        functions::start_forwarding_log();
        let pool = match kind {
            "exclusive" => Pool::open_exclusive(&source),
            _ => Pool::open(&source),
        }
        .map_err(|error| errors::convert_error(py, error))?;
        let [connection_class, cursor_factory, row_factory, adapters] = factories;
        let io_mode = match connection_class
            .getattr(py, intern!(py, "_is_async"))?
            .is_truthy(py)?
        {
            true => IoMode::Async,
            false => IoMode::Blocking,
        };
        let defaults = ConnectionDefaults {
            io_mode,
            autocommit,
            row_factory,
            cursor_factory,
            adapters: InheritedAdapters::new(adapters),
            source: connection_source,
            call_site: None,
        };
        let open = Some(OpenPool {
            pool,
            connection_class,
            defaults,
        });
        self.state.set(|state| state, State { io_mode, open });
        Ok(())
    }

    /// Borrows a connection, waiting at most `timeout` seconds, or else `borrow_timeout`.
    #[pyo3(signature = (timeout = None, *, autocommit = None, row_factory = None))]
    fn borrow(
        &self,
        py: Python<'_>,
        timeout: Option<f64>,
        autocommit: Option<bool>,
        row_factory: Option<Py<PyAny>>,
    ) -> PyResult<Py<PyAny>> {
        let job = self
            .prepare_borrow(py)
            .and_then(|(pool, class, mut defaults)| {
                defaults.autocommit = autocommit.unwrap_or(defaults.autocommit);
                if let Some(row_factory) = row_factory {
                    defaults.row_factory = row_factory;
                }
                let options = BorrowOptions {
                    timeout: timeout.map(parse_timeout).transpose()?,
                    call_site: defaults.call_site.clone(),
                    task_id: if pool.is_shared() {
                        self.io_mode().get_task_id(py)?
                    } else {
                        None
                    },
                };
                Ok(Acquire {
                    future: Box::pin(pool.borrow(options)),
                    class,
                    defaults: Some(defaults),
                })
            });
        self.io_mode().run(py, job)
    }

    /// Releases a connection. An open transaction is rolled back.
    fn release(&self, py: Python<'_>, connection: &BaseConnection) -> PyResult<Py<PyAny>> {
        self.check_ownership(connection)?;
        connection.release();
        self.io_mode().return_ready(py, Ok(py.None()))
    }

    /// Parks a connection with its open transaction, and returns the token that resumes it.
    fn park(&self, py: Python<'_>, connection: Py<BaseConnection>) -> PyResult<Py<PyAny>> {
        let job = self
            .pool()
            .and_then(|_| self.check_ownership(connection.get()));
        self.io_mode().run(py, job.map(|()| Park::new(connection)))
    }

    /// Resumes a parked transaction. A token is valid once.
    fn resume(&self, py: Python<'_>, token: &str) -> PyResult<Py<PyAny>> {
        let job = self
            .prepare_borrow(py)
            .map(|(pool, class, defaults)| Acquire {
                future: Box::pin(pool.resume(token, defaults.call_site.clone())),
                class,
                defaults: Some(defaults),
            });
        self.io_mode().run(py, job)
    }

    /// The pool's counters, gauges and durations.
    fn stats(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        let pool = self.pool()?;
        let convert =
            |py: Python<'_>, stats: Stats| Ok(convert_stats(py, &stats)?.into_any().unbind());
        if self.io_mode() == IoMode::Blocking {
            return IoMode::Blocking.run(py, Ok(FutureJob::new(pool.fetch_stats(), convert)));
        }
        let stats = py.detach(|| pool.fetch_stats_blocking());
        convert(py, stats.map_err(|error| errors::convert_error(py, error))?)
    }

    /// Retires the pool's connections, borrowed ones as they are released.
    fn clear(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        let pool = self.pool()?;
        let job = FutureJob::new(pool.clear(), |py, ()| Ok(py.None()));
        self.io_mode().run(py, Ok(job))
    }

    /// Closes this handle, and clears the pool if no other handle uses it.
    fn close(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        if let Some(OpenPool { pool, .. }) = self.state.with(|state| state.open.take()) {
            py.detach(|| pool.close());
        }
        self.io_mode().return_ready(py, Ok(py.None()))
    }

    #[getter]
    fn closed(&self) -> bool {
        self.state.with(|state| state.open.is_none())
    }

    /// The conversions that this handle's connections start with.
    #[getter]
    fn adapters(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        let owned = self
            .with_open_pool(|open| open.defaults.adapters.clone_ref(py))?
            .into_owned(py)?;
        self.with_open_pool(|open| {
            std::mem::replace(&mut open.defaults.adapters, owned.clone_ref(py))
        })?;
        Ok(owned.get_map(py))
    }

    #[getter]
    fn _label(&self) -> Option<String> {
        self.with_open_pool(|open| open.pool.config().label()).ok()
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.state.traverse(|state| {
            state
                .open
                .as_ref()
                .map_or(Ok(()), |open| open.defaults.traverse(visit))
        })
    }
}

pub fn convert_stats<'py>(py: Python<'py>, stats: &Stats) -> PyResult<Bound<'py, PyDict>> {
    let fields = PyDict::new(py);
    for (name, stat) in stats.fields() {
        match stat {
            Stat::Count(count) => fields.set_item(name, count)?,
            Stat::Seconds(seconds) => fields.set_item(name, seconds)?,
        }
    }
    Ok(fields)
}

pub fn parse_timeout(timeout: f64) -> PyResult<Duration> {
    clock::seconds(timeout).ok_or_else(|| {
        ProgrammingError::new_err(format!(
            "timeout must be zero or more seconds, not {timeout}"
        ))
    })
}
