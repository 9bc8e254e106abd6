//! Requests without results: transaction control, and draining an interrupted request.

use std::task::Waker;

use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use rpool_core::{Request, Step, Submission};

use super::BaseConnection;
use super::lock::ConnectionLock;
use crate::errors::OperationalError;
use crate::wait::{Deadline, Dispatcher, Job, JobStep};

/// What happens to the connection when a [`Command`] ends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AfterCommand {
    KeepConnection,
    /// Keep it, and discard the command's error, which would replace a propagating exception.
    KeepIgnoringErrors,
    /// Release the connection, whether the command succeeds, fails or is dropped.
    Release,
    /// Release it, and discard the command's error.
    ReleaseIgnoringErrors,
}

/// A request without results.
pub struct Command {
    lock: ConnectionLock,
    submission: Submission,
    is_rollback: bool,
    after: AfterCommand,
}

impl Command {
    pub fn new(connection: Py<BaseConnection>, request: Request, after: AfterCommand) -> Self {
        Self {
            lock: ConnectionLock::new(connection),
            is_rollback: matches!(request, Request::Rollback),
            submission: Submission::new(None, request),
            after,
        }
    }

    fn step_request(&mut self, py: Python<'_>, waker: &Waker) -> PyResult<Step<()>> {
        let Self {
            lock, submission, ..
        } = self;
        if !submission.is_sent() {
            if self.is_rollback {
                ready!(lock.acquire(py, waker)?);
                lock.connection.get().abort_transfer(None);
            }
            ready!(lock.acquire_outside_transfer(py, waker)?);
        }
        lock.step(py, waker, |locked| {
            if !submission.is_sent() && !ready!(locked.submit(submission)?) {
                return Ok(Step::Done(()));
            }
            Ok(locked.drain_request()?)
        })
    }
}

impl Job for Command {
    fn get_dispatcher(&self) -> Option<&dyn Dispatcher> {
        self.lock.get_dispatcher()
    }

    fn step(&mut self, py: Python<'_>, waker: &Waker) -> JobStep {
        match self.step_request(py, waker) {
            Err(error)
                if matches!(
                    self.after,
                    AfterCommand::KeepIgnoringErrors | AfterCommand::ReleaseIgnoringErrors
                ) && error.is_instance_of::<PyException>(py) => {}
            step => ready!(step?),
        }
        Ok(Step::Done(py.None()))
    }
}

impl Drop for Command {
    fn drop(&mut self) {
        if matches!(
            self.after,
            AfterCommand::Release | AfterCommand::ReleaseIgnoringErrors
        ) {
            self.lock.connection.get().release();
        }
    }
}

/// Drains an interrupted request.
pub struct Drain {
    lock: ConnectionLock,
    deadline: Deadline,
}

impl Drain {
    pub fn new(connection: Py<BaseConnection>, deadline: Deadline) -> Self {
        Self {
            lock: ConnectionLock::new(connection),
            deadline,
        }
    }
}

impl Job for Drain {
    fn step(&mut self, py: Python<'_>, waker: &Waker) -> JobStep {
        ready!(self.lock.acquire_outside_transfer(py, waker)?);
        match self
            .lock
            .step(py, waker, |locked| Ok(locked.drain_interrupted()?))?
        {
            Step::Done(()) => Ok(Step::Done(py.None())),
            Step::Wait(interest) => {
                self.deadline
                    .limit(interest)
                    .map(Step::Wait)
                    .ok_or_else(|| {
                        OperationalError::new_err(
                            "timeout expired before the server responded to the cancel request",
                        )
                    })
            }
        }
    }
}
