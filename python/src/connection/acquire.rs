//! Borrowing, resuming and parking.

use std::pin::Pin;
use std::task::Waker;

use pyo3::prelude::*;
use rpool_core::{Connection, ParkError, Step, wait};

use super::lock::ConnectionLock;
use super::{BaseConnection, ConnectionDefaults};
use crate::errors;
use crate::wait::{Job, JobStep};

type BoxFuture<T> = Pin<Box<dyn Future<Output = T> + Send>>;

/// A borrow or a resume.
pub struct Acquire {
    pub future: BoxFuture<rpool_core::Result<Connection>>,
    pub class: Py<PyAny>,
    pub defaults: Option<ConnectionDefaults>,
}

impl Job for Acquire {
    fn step(&mut self, py: Python<'_>, waker: &Waker) -> JobStep {
        let core = ready!(wait::step(self.future.as_mut(), waker))
            .map_err(|error| errors::convert_error(py, error))?;
        let connection = self.class.bind(py).call0()?.cast_into::<BaseConnection>()?;
        connection.get().attach(
            py,
            core,
            self.defaults.take().expect("a finished job is not stepped"),
        );
        Ok(Step::Done(connection.into_any().unbind()))
    }
}

pub struct Park {
    lock: ConnectionLock,
    future: Option<BoxFuture<Result<String, ParkError>>>,
}

impl Park {
    pub fn new(connection: Py<BaseConnection>) -> Self {
        Self {
            lock: ConnectionLock::new(connection),
            future: None,
        }
    }
}

impl Job for Park {
    fn step(&mut self, py: Python<'_>, waker: &Waker) -> JobStep {
        let future = match &mut self.future {
            Some(future) => future,
            None => {
                ready!(self.lock.acquire_outside_transfer(py, waker)?);
                let core = self
                    .lock
                    .connection
                    .get()
                    .detach()
                    .ok_or_else(errors::build_connection_closed_error)?;
                self.future.insert(Box::pin(core.park()))
            }
        };
        let parked = ready!(wait::step(future.as_mut(), waker));
        self.future = None;
        let connection = self.lock.connection.get();
        let result = match parked {
            Ok(token) => {
                connection.mark_parked();
                Ok(Step::Done(token.into_pyobject(py)?.into_any().unbind()))
            }
            Err(ParkError {
                connection: core,
                error,
            }) => {
                connection.reattach(core);
                Err(errors::convert_error(py, error))
            }
        };
        self.lock.release();
        result
    }
}

impl Drop for Park {
    fn drop(&mut self) {
        // The dropped future owns the core's connection, and releases it.
        if self.future.is_some() {
            self.lock.connection.get().release();
        }
    }
}
