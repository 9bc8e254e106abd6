//! Runs a [`Job`] on a thread, under asyncio or under gevent. It knows no connection or cursor.

mod descriptor;
pub mod operation;
pub mod reactor;

use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Waker;
use std::time::{Duration, Instant};

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use rpool_core::{Interest, Step, wait};

use crate::cpython;
use operation::Operation;
use reactor::{Reactor, Registration};

/// The longest delay in handling a signal that arrives on another thread, or just before `poll`.
const SIGNAL_CHECK_INTERVAL: Duration = Duration::from_millis(100);

static IS_GEVENT_PATCHED: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Copy)]
pub struct Deadline(Option<Instant>);

impl Deadline {
    /// With `None` or infinite `seconds`, the deadline never expires.
    pub fn after(seconds: Option<f64>) -> Self {
        let timeout =
            seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds.max(0.0)).ok());
        Self(timeout.and_then(|timeout| Instant::now().checked_add(timeout)))
    }

    /// Returns `interest` with its timeout limited to the deadline, or `None` if that has expired.
    pub fn limit(self, interest: Interest) -> Option<Interest> {
        match self.0 {
            Some(deadline) => Some(limit_timeout(
                interest,
                deadline.checked_duration_since(Instant::now())?,
            )),
            None => Some(interest),
        }
    }
}

fn limit_timeout(interest: Interest, limit: Duration) -> Interest {
    let timeout = Some(interest.timeout.map_or(limit, |timeout| timeout.min(limit)));
    Interest {
        timeout,
        ..interest
    }
}

pub type JobStep = PyResult<Step<Py<PyAny>>>;

/// A non-blocking state machine. Dropping it cancels it, in any state.
pub trait Job: Send + 'static {
    fn step(&mut self, py: Python<'_>, waker: &Waker) -> JobStep;

    /// The writer of a request that the last step may have queued, in `IoMode::Blocking`.
    fn get_dispatcher(&self) -> Option<&dyn Dispatcher> {
        None
    }

    /// What `async with` binds to its target, given the job's result.
    fn get_enter_value(&self, py: Python<'_>, result: &Py<PyAny>) -> PyResult<Py<PyAny>> {
        Ok(result.clone_ref(py))
    }
}

/// Writes a queued request without the GIL. A write to a local server can switch the CPU to that
/// server, and holding the GIL meanwhile would stall every other thread.
pub trait Dispatcher: Sync {
    /// Called without the GIL. Returns what to wait for instead of `interest`.
    fn dispatch(&self, interest: Interest) -> Option<Interest>;
}

/// Whether an object's methods block or return awaitables.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum IoMode {
    #[default]
    Blocking,
    Async,
}

impl IoMode {
    pub fn run(self, py: Python<'_>, job: PyResult<impl Job>) -> PyResult<Py<PyAny>> {
        match (self, job) {
            (Self::Blocking, job) => run_blocking(py, job?),
            (Self::Async, Ok(job)) => Operation::pending(py, Box::new(job)),
            (Self::Async, Err(error)) => Operation::ready(py, Err(error)),
        }
    }

    /// Whether a wait releases the GIL. It does not under an event loop.
    pub fn releases_gil(self) -> bool {
        self == Self::Blocking && !IS_GEVENT_PATCHED.load(Ordering::Relaxed)
    }

    /// Identifies the running task or greenlet. `None` for a plain thread.
    pub fn get_task_id(self, py: Python<'_>) -> PyResult<Option<u64>> {
        let task = match self {
            // It fails if the borrow is created outside the loop.
            Self::Async => imported!(py, "asyncio", "current_task")?.call0().ok(),
            Self::Blocking if is_gevent_patched(py)? => {
                Some(imported!(py, "gevent", "getcurrent")?.call0()?)
            }
            Self::Blocking => None,
        };
        Ok(task.map(|task| task.as_ptr().addr() as u64))
    }

    /// Returns an available result: directly, or as a finished awaitable.
    pub fn return_ready(self, py: Python<'_>, result: PyResult<Py<PyAny>>) -> PyResult<Py<PyAny>> {
        match self {
            Self::Blocking => result,
            Self::Async => Operation::ready(py, result),
        }
    }

    /// Raises `TypeError` if `statement`, such as `with` or `for`, is used in the wrong mode.
    pub fn require(self, expected: Self, statement: &str) -> PyResult<()> {
        let message = match (self, expected) {
            (Self::Async, Self::Blocking) => {
                format!("this object is asynchronous: use 'async {statement}'")
            }
            (Self::Blocking, Self::Async) => {
                format!("this object is not asynchronous: use a plain '{statement}'")
            }
            _ => return Ok(()),
        };
        Err(pyo3::exceptions::PyTypeError::new_err(message))
    }
}

fn run_blocking(py: Python<'_>, mut job: impl Job) -> PyResult<Py<PyAny>> {
    thread_local! {
        static WAKER: Waker = wait::thread_waker();
    }
    if is_gevent_patched(py)? {
        return run_in_gevent(py, &mut job);
    }
    let waker = WAKER
        .try_with(Waker::clone)
        .unwrap_or_else(|_| wait::thread_waker());
    loop {
        let interest = match job.step(py, &waker)? {
            Step::Done(value) => return Ok(value),
            Step::Wait(interest) => interest,
        };
        let dispatcher = job.get_dispatcher();
        py.detach(|| {
            let interest = dispatcher
                .and_then(|dispatcher| dispatcher.dispatch(interest))
                .unwrap_or(interest);
            limit_timeout(interest, SIGNAL_CHECK_INTERVAL).block()
        });
        cpython::run_signal_handlers(py)?;
    }
}

fn is_gevent_patched(py: Python<'_>) -> PyResult<bool> {
    if IS_GEVENT_PATCHED.load(Ordering::Relaxed) {
        return Ok(true);
    }
    let modules = imported!(py, "sys", "modules")?.cast::<PyDict>()?;
    let Some(monkey) = modules.get_item(intern!(py, "gevent.monkey"))? else {
        return Ok(false);
    };
    let Some(is_patched) = monkey.getattr_opt(intern!(py, "is_module_patched"))? else {
        return Ok(false);
    };
    let patched = is_patched.call1((intern!(py, "socket"),))?.is_truthy()?;
    IS_GEVENT_PATCHED.store(patched, Ordering::Relaxed);
    Ok(patched)
}

fn run_in_gevent(py: Python<'_>, job: &mut dyn Job) -> PyResult<Py<PyAny>> {
    let watcher = imported!(py, "rpool._gevent", "get_hub_watcher")?.call0()?;
    let registration = Registration::new(
        watcher
            .getattr(intern!(py, "reactor"))?
            .cast_into::<Reactor>()?,
    );
    loop {
        match job.step(py, &registration.waker)? {
            Step::Done(value) => return Ok(value),
            Step::Wait(interest) => {
                watcher.call_method1(intern!(py, "wait"), (registration.wait(py, interest)?,))?
            }
        };
    }
}
