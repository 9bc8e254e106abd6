//! A pool of Python objects. `rpool.ObjectPool` and `rpool.AsyncObjectPool` extend it.

mod callback;
pub mod lease;
pub mod tasks;

use std::pin::{Pin, pin};
use std::sync::OnceLock;
use std::task::Waker;

use pyo3::exceptions::{PyResourceWarning, PyRuntimeError};
use pyo3::prelude::*;
use pyo3::types::PyDict;
use pyo3::{IntoPyObjectExt, PyTraverseError, PyVisit, intern};
use rpool_core::object_pool::{
    LeaseId, ObjectError, ObjectLease, ObjectPool, ObjectRegistry, ObjectTypes,
};
use rpool_core::{CallSite, Generation, Step, wait};

use self::callback::PythonCallback;
use self::lease::Lease;
use self::tasks::ObjectTaskReceiver;
use crate::errors::{self, PoolClosed, ProgrammingError};
use crate::mutex::StateMutex;
use crate::wait::{IoMode, Job, JobStep};
use crate::{call_site, cpython, functions, pool};

pub struct PythonTypes;

impl ObjectTypes for PythonTypes {
    type Object = Py<PyAny>;
    type Exception = PyErr;
}

pub static OBJECT_POOLS: ObjectRegistry<PythonTypes> = ObjectRegistry::new();

struct OpenPool {
    core: ObjectPool<PythonTypes>,
    io_mode: IoMode,
    check: Option<PythonCallback>,
    reset: Option<PythonCallback>,
}

#[pyclass(frozen, subclass, module = "rpool._rpool")]
pub struct BaseObjectPool {
    open: OnceLock<OpenPool>,
    /// The process in which a worker runs, and its event loop or `None`.
    worker: StateMutex<Option<(Generation, Py<PyAny>)>>,
}

impl BaseObjectPool {
    fn get_initialized(&self) -> PyResult<&OpenPool> {
        let open = self.open.get();
        open.ok_or_else(|| PyRuntimeError::new_err("the pool's __init__ was not called"))
    }

    fn get_open(&self, py: Python<'_>) -> PyResult<&OpenPool> {
        let open = self.get_initialized()?;
        match open.core.is_closed() {
            true => Err(convert_error(py, ObjectError::Closed)),
            false => Ok(open),
        }
    }

    /// Resets the object and ends its lease. An asynchronous pool starts this without an `await`.
    fn release_lease(
        slf: &Bound<'_, Self>,
        lease: ObjectLease<PythonTypes>,
    ) -> PyResult<Py<PyAny>> {
        let (py, open) = (slf.py(), slf.get().get_initialized()?);
        let Some(reset) = open
            .reset
            .as_ref()
            .filter(|_| open.io_mode == IoMode::Async)
        else {
            let release = pin!(lease.release(open.reset.as_ref()));
            let Step::Done(result) = wait::step(release, Waker::noop()) else {
                unreachable!("only the callbacks of an asynchronous pool are pending");
            };
            return open.io_mode.return_ready(py, result.map(|()| py.None()));
        };
        let reset = reset.clone_ref(py);
        let mut job = FutureJob::new(async move {
            lease.release(Some(&reset)).await?;
            Ok(None::<bool>)
        });
        match job.step(py, Waker::noop()) {
            Ok(Step::Wait(_)) => IoMode::Async.run(py, Ok(job)),
            result => IoMode::Async.return_ready(py, result.map(|_| py.None())),
        }
    }
}

impl OpenPool {
    fn reclaim_leaks(&self, py: Python<'_>) {
        let is_referenced = |object: &Py<PyAny>| cpython::get_reference_count(object.bind(py)) > 1;
        for call_site in self.core.reclaim_leaks(is_referenced) {
            let location = call_site.map_or(String::new(), |CallSite { file, line }| {
                format!(" at {file}:{line}")
            });
            cpython::warn_from_drop::<PyResourceWarning>(&format!(
                "an object borrowed{location} was never released: use 'with' or release()"
            ));
        }
    }
}

#[pymethods]
impl BaseObjectPool {
    #[new]
    #[pyo3(signature = (*_args, **_kwargs))]
    fn new(_args: &Bound<'_, PyAny>, _kwargs: Option<&Bound<'_, PyDict>>) -> Self {
        Self {
            open: OnceLock::new(),
            worker: StateMutex::default(),
        }
    }

    /// Returns `min_size`.
    fn _open(
        &self,
        py: Python<'_>,
        name: String,
        options: Vec<(String, String)>,
        check: Option<Py<PyAny>>,
        reset: Option<Py<PyAny>>,
        is_async: bool,
    ) -> PyResult<usize> {
        let options: Vec<_> = options.iter().map(|(k, v)| (&**k, &**v)).collect();
        let core = ObjectPool::new(&OBJECT_POOLS, name, &options)
            .map_err(|error| errors::convert_error(py, error))?;
        let min_size = core.min_size();
        let io_mode = match is_async {
            true => IoMode::Async,
            false => IoMode::Blocking,
        };
        let open = OpenPool {
            core,
            io_mode,
            check: check.map(|function| PythonCallback::check(function, io_mode)),
            reset: reset.map(|function| PythonCallback::reset(function, io_mode)),
        };
        functions::start_forwarding_log();
        self.open
            .set(open)
            .map_err(|_| PyRuntimeError::new_err("the pool's __init__ was called twice"))?;
        Ok(min_size)
    }

    /// Calls `_start_worker` unless a worker runs in this process, on the running event loop.
    fn _ensure_worker(slf: &Bound<'_, Self>) -> PyResult<()> {
        let (py, this) = (slf.py(), slf.get());
        let open = this.get_open(py)?;
        let event_loop = match open.io_mode {
            IoMode::Blocking => py.None().into_bound(py),
            IoMode::Async => imported!(py, "asyncio", "get_running_loop")?.call0()?,
        };
        let get_worker_loop = |worker: &Option<(Generation, Py<PyAny>)>| {
            let (_, worker_loop) = worker
                .as_ref()
                .filter(|(process, _)| process.is_current())?;
            Some(worker_loop.bind(py).clone())
        };
        let worker_loop = this.worker.with(|worker| get_worker_loop(worker));
        if let Some(worker_loop) = &worker_loop {
            if worker_loop.is(&event_loop) {
                return Ok(());
            }
            if !worker_loop.call_method0("is_closed")?.is_truthy()? {
                return Err(ProgrammingError::new_err(
                    "this pool's objects belong to another event loop, which is not closed: \
                     create one AsyncObjectPool for each loop",
                ));
            }
        }
        let attached = this.worker.with(|worker| {
            let current_loop = get_worker_loop(worker);
            let is_unchanged =
                current_loop.as_ref().map(Bound::as_ptr) == worker_loop.as_ref().map(Bound::as_ptr);
            is_unchanged.then(|| {
                let previous = worker.replace((Generation::current(), event_loop.clone().unbind()));
                (previous, open.core.attach_worker())
            })
        });
        let Some((_previous, receiver)) = attached else {
            // Another thread has started a worker since the check.
            return Self::_ensure_worker(slf);
        };
        receiver
            .map_err(|error| convert_error(py, error))
            .and_then(|receiver| {
                let receiver = ObjectTaskReceiver::new(receiver, open.io_mode);
                slf.call_method1(intern!(py, "_start_worker"), (receiver,))
            })
            .map(drop)
            .inspect_err(|_| this._detach_worker())
    }

    fn _detach_worker(&self) {
        self.worker.set(|worker| worker, None);
    }

    /// Borrows an object, waiting at most `timeout` seconds, or else `borrow_timeout`.
    #[pyo3(signature = (timeout = None))]
    fn borrow(slf: &Bound<'_, Self>, timeout: Option<f64>) -> PyResult<Py<PyAny>> {
        let build_job = || {
            let timeout = timeout.map(pool::parse_timeout).transpose()?;
            let (call_site, pool) = (call_site::find_call_site(slf.py())?, slf.clone().unbind());
            let future = async move {
                let OpenPool { core, check, .. } = pool.get().get_initialized()?;
                let id = core.borrow(timeout, call_site, check.as_ref()).await;
                id.map_err(|error| Python::attach(|py| convert_error(py, error)))
            };
            Ok(Borrow {
                pool: slf.clone().unbind(),
                future: Box::pin(future),
                is_started: false,
            })
        };
        slf.get()
            .get_initialized()?
            .io_mode
            .run(slf.py(), build_job())
    }

    /// Releases a borrowed object, given the object or its lease.
    #[pyo3(signature = (borrowed, /))]
    fn release(slf: &Bound<'_, Self>, borrowed: &Bound<'_, PyAny>) -> PyResult<Py<PyAny>> {
        let (py, OpenPool { core, io_mode, .. }) = (slf.py(), slf.get().get_initialized()?);
        let id = match borrowed.cast_exact::<Lease>().map(Bound::get) {
            Ok(lease) if lease.pool.is(slf) => Some(lease.id),
            _ => core.find_lease(|object| object.is(borrowed)),
        };
        if id.is_some_and(LeaseId::is_inherited) {
            return io_mode.return_ready(py, Ok(py.None()));
        }
        let lease = id.and_then(|id| core.take_lease(id)).ok_or_else(|| {
            ProgrammingError::new_err(
                "the object is not borrowed from this pool: it was already released, or belongs \
                 to another pool or process",
            )
        })?;
        Self::release_lease(slf, lease)
    }

    /// The pool's counters, gauges and durations.
    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        pool::convert_stats(py, &self.get_open(py)?.core.stats())
    }

    /// Clears or closes the pool, and waits for `close` callbacks. Returns whether it is empty.
    fn _retire_objects(slf: &Bound<'_, Self>, is_final: bool) -> PyResult<Py<PyAny>> {
        let (py, OpenPool { core, io_mode, .. }) = (slf.py(), slf.get().get_initialized()?);
        if is_final && core.is_closed() {
            return io_mode.return_ready(py, false.into_py_any(py));
        }
        if slf.get().get_open(py)?.core.stats().gauges.size() > 0 {
            Self::_ensure_worker(slf)?;
        }
        match is_final {
            true => core.close(),
            false => core.clear(),
        }
        let pool = slf.clone().unbind();
        let job = FutureJob::new(async move {
            Ok(pool.get().get_initialized()?.core.wait_for_closing().await)
        });
        io_mode.run(py, Ok(job))
    }

    #[getter]
    fn closed(&self) -> bool {
        self.open.get().is_none_or(|open| open.core.is_closed())
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        let callbacks = self.open.get().map(|open| [&open.check, &open.reset]);
        for callback in callbacks.into_iter().flatten().flatten() {
            visit.call(&callback.function)?;
        }
        self.worker
            .traverse(|worker| visit.call(worker.as_ref().map(|(_, event_loop)| event_loop)))
    }

    fn __clear__(&self) {
        if let Some(open) = self.open.get() {
            open.core.close();
        }
        self._detach_worker();
    }
}

fn convert_error(py: Python<'_>, error: ObjectError<PyErr>) -> PyErr {
    match error {
        ObjectError::Raised(exception) => exception,
        ObjectError::Closed => PoolClosed::new_err("the pool is closed"),
        ObjectError::Pool(error) => errors::convert_error(py, error),
    }
}

struct Borrow<F> {
    pool: Py<BaseObjectPool>,
    future: Pin<Box<F>>,
    is_started: bool,
}

impl<F: Future<Output = PyResult<LeaseId>> + Send + 'static> Job for Borrow<F> {
    fn step(&mut self, py: Python<'_>, waker: &Waker) -> JobStep {
        if !std::mem::replace(&mut self.is_started, true) {
            BaseObjectPool::_ensure_worker(self.pool.bind(py))?;
        }
        match wait::step(self.future.as_mut(), waker) {
            Step::Done(id) => {
                let lease = Lease::new(self.pool.clone_ref(py), id?);
                Ok(Step::Done(lease.into_py_any(py)?))
            }
            Step::Wait(interest) => {
                // The pool is not notified when the application drops its last reference.
                self.pool.get().get_initialized()?.reclaim_leaks(py);
                Ok(Step::Wait(interest))
            }
        }
    }

    fn get_enter_value(&self, py: Python<'_>, lease: &Py<PyAny>) -> PyResult<Py<PyAny>> {
        lease.bind(py).cast_exact::<Lease>()?.get().object(py)
    }
}

/// One of the core's futures, whose output becomes the job's result.
struct FutureJob<F>(Pin<Box<F>>);

impl<F> FutureJob<F> {
    fn new(future: F) -> Self {
        Self(Box::pin(future))
    }
}

impl<F, T> Job for FutureJob<F>
where
    F: Future<Output = PyResult<T>> + Send + 'static,
    T: for<'py> IntoPyObject<'py>,
{
    fn step(&mut self, py: Python<'_>, waker: &Waker) -> JobStep {
        let value = ready!(wait::step(self.0.as_mut(), waker))?;
        Ok(Step::Done(value.into_py_any(py)?))
    }
}
