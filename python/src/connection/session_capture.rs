//! A borrower's session state, captured for a later borrow.

use std::task::Waker;

use pyo3::prelude::*;
use rpool_core::{SessionCapture, Step};

use super::BaseConnection;
use super::lock::ConnectionLock;
use crate::wait::{Job, JobStep};

#[pyclass(frozen, module = "rpool._rpool")]
pub struct SessionSnapshot(pub rpool_core::SessionSnapshot);

#[pymethods]
impl SessionSnapshot {
    fn __bool__(&self) -> bool {
        !self.0.settings.is_empty() || self.0.script.is_some()
    }
}

/// Its result is a [`SessionSnapshot`], or `None` if the state cannot be restored.
pub struct Capture {
    lock: ConnectionLock,
    capture: SessionCapture,
}

impl Capture {
    pub fn new(connection: Py<BaseConnection>, capture: SessionCapture) -> Self {
        Self {
            lock: ConnectionLock::new(connection),
            capture,
        }
    }
}

impl Job for Capture {
    fn step(&mut self, py: Python<'_>, waker: &Waker) -> JobStep {
        let Self { lock, capture } = self;
        ready!(lock.acquire_outside_transfer(py, waker)?);
        let snapshot = ready!(lock.step(py, waker, |locked| Ok(locked.capture_session(capture)?))?);
        let result = snapshot.map(SessionSnapshot).into_pyobject(py)?;
        Ok(Step::Done(result.unbind()))
    }
}
