//! A FIFO lock that serializes the jobs of threads or tasks that share a connection.

use std::pin::Pin;
use std::task::Waker;

use pyo3::prelude::*;
use rpool_core::types::TypeCatalog;
use rpool_core::{
    Connection, Diagnostic, Error, Event, Interest, SessionCapture, SessionSnapshot, Sql, Step,
    Submission, Submitted, TypeLoader, wait,
};

use super::BaseConnection;
use crate::errors::OperationalError;
use crate::wait::{Dispatcher, IoMode};

pub enum StepError {
    Core(Error),
    Python(PyErr),
}

impl From<Error> for StepError {
    fn from(error: Error) -> Self {
        Self::Core(error)
    }
}

impl From<PyErr> for StepError {
    fn from(error: PyErr) -> Self {
        Self::Python(error)
    }
}

pub type StepResult<T> = Result<Step<T>, StepError>;

/// The core's connection, while a job holds its lock.
pub struct LockedConnection<'a> {
    pub core: &'a mut Connection,
    notices: &'a mut Vec<Diagnostic>,
    sql: &'a mut Option<Sql>,
    io_mode: IoMode,
}

impl LockedConnection<'_> {
    /// Advances `submission`. Returns false if it had nothing to send: no transaction to end.
    pub fn submit(&mut self, submission: &mut Submission) -> Result<Step<bool>, Error> {
        Ok(match ready!(submission.step(self.core, self.notices)?) {
            Submitted::Skipped => Step::Done(false),
            Submitted::Begin => Step::Done(true),
            Submitted::Queued(sql) => {
                *self.sql = sql;
                match self.io_mode.releases_gil() {
                    // The `Dispatcher` writes the request after the GIL has been released.
                    true => Step::Wait(Interest::YIELD_NOW),
                    false => Step::Done(true),
                }
            }
        })
    }

    /// The next event. A notice is queued for the handlers, and returned as `None`.
    #[inline]
    pub fn next_event(&mut self) -> Result<Option<Event<'_>>, Error> {
        Ok(match self.core.next_event()? {
            Event::Notice(notice) => {
                self.notices.push(notice);
                None
            }
            event => Some(event),
        })
    }

    pub fn drain_request(&mut self) -> Result<Step<()>, Error> {
        self.core.drain_request(self.notices)
    }

    pub fn drain_interrupted(&mut self) -> Result<Step<()>, Error> {
        self.core.drain_interrupted(self.notices)
    }

    pub fn capture_session(
        &mut self,
        capture: &mut SessionCapture,
    ) -> Result<Step<Option<SessionSnapshot>>, Error> {
        capture.step(self.core, self.notices)
    }

    pub fn load_types(&mut self, loader: &mut TypeLoader) -> Result<Step<TypeCatalog>, Error> {
        // An error's position would refer to the catalog query, not to the user's statement.
        *self.sql = None;
        loader.step(self.core, self.notices)
    }
}

type PermitFuture = Pin<Box<dyn Future<Output = ()> + Send>>;

/// One job's use of the lock. Dropping it during a request cancels the request.
pub struct ConnectionLock {
    pub connection: Py<BaseConnection>,
    permit_future: Option<PermitFuture>,
    is_held: bool,
    notices: Vec<Diagnostic>,
    /// The last statement sent, which an error's position refers to.
    pub sql: Option<Sql>,
}

impl ConnectionLock {
    pub fn new(connection: Py<BaseConnection>) -> Self {
        Self {
            connection,
            permit_future: None,
            is_held: false,
            notices: Vec::new(),
            sql: None,
        }
    }

    /// Acquires the lock and calls `callback`. The lock is released when `callback` finishes or
    /// fails.
    #[inline]
    pub fn step<T>(
        &mut self,
        py: Python<'_>,
        waker: &Waker,
        callback: impl FnOnce(&mut LockedConnection<'_>) -> StepResult<T>,
    ) -> PyResult<Step<T>> {
        ready!(self.acquire(py, waker)?);
        let connection = self.connection.get();
        let step_result = connection.with_core(|core| {
            let step_result = callback(&mut LockedConnection {
                core,
                notices: &mut self.notices,
                sql: &mut self.sql,
                io_mode: connection.io_mode(),
            });
            if matches!(step_result, Ok(Step::Wait(_))) {
                connection.wake_on_release(waker);
            } else {
                connection.finish_wait(core);
            }
            step_result
        })?;
        let result = match step_result {
            Ok(step) => Ok(step),
            Err(StepError::Python(error)) => return Err(error),
            Err(StepError::Core(error)) => {
                Err(connection
                    .settings()
                    .convert_error(py, error, self.sql.as_ref()))
            }
        };
        let has_ended = !matches!(result, Ok(Step::Wait(_)));
        if has_ended {
            self.release();
        }
        BaseConnection::call_handlers(
            self.connection.bind(py),
            std::mem::take(&mut self.notices),
            has_ended,
        )?;
        result
    }

    pub fn acquire(&mut self, py: Python<'_>, waker: &Waker) -> PyResult<Step<()>> {
        if self.is_held {
            return Ok(Step::Done(()));
        }
        let connection = self.connection.get();
        if self.permit_future.is_none() {
            if let Ok(permit) = connection.job_semaphore.try_acquire() {
                permit.forget();
                self.is_held = true;
                return Ok(Step::Done(()));
            }
            connection.check_process()?;
        }
        let permit_future = self.permit_future.get_or_insert_with(|| {
            let connection = self.connection.clone_ref(py);
            Box::pin(async move {
                if let Ok(permit) = connection.get().job_semaphore.acquire().await {
                    permit.forget();
                }
            })
        });
        ready!(wait::step(permit_future.as_mut(), waker));
        (self.permit_future, self.is_held) = (None, true);
        Ok(Step::Done(()))
    }

    /// As `acquire`, but fails during a COPY or stream, which holds no lock between its calls.
    pub fn acquire_outside_transfer(
        &mut self,
        py: Python<'_>,
        waker: &Waker,
    ) -> PyResult<Step<()>> {
        ready!(self.acquire(py, waker)?);
        if self.connection.get().transfer_id().is_some() {
            self.release();
            return Err(OperationalError::new_err(
                "another command is already in progress: finish the copy() or stream() first",
            ));
        }
        Ok(Step::Done(()))
    }

    /// The connection, while the lock is held.
    pub fn get_dispatcher(&self) -> Option<&dyn Dispatcher> {
        self.is_held.then(|| self.connection.get() as _)
    }

    pub fn release(&mut self) {
        if std::mem::take(&mut self.is_held) {
            self.connection.get().job_semaphore.add_permits(1);
        }
    }
}

impl Drop for ConnectionLock {
    fn drop(&mut self) {
        if self.is_held {
            self.connection.get().interrupt();
            self.release();
        }
    }
}
