//! One epoll descriptor for each event loop, which multiplexes sockets, timers and wake-ups.
//!
//! The loop registers it once, so a query needs no `add_reader`, `call_later` or `call_soon`.

use std::collections::{BTreeSet, VecDeque};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use pyo3::exceptions::asyncio::CancelledError;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyWeakrefReference};
use pyo3::{PyTraverseError, PyVisit, intern};
use rpool_core::{Generation, Interest};
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, eventfd};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};

use super::descriptor::{ProcessOwnedFd, arm_socket};
use crate::mutex::StateMutex;

const EVENT_FD_TOKEN: u64 = 0;
const TIMER_TOKEN: u64 = 1;
static NEXT_TOKEN: AtomicU64 = AtomicU64::new(2);

/// The maximum number of waiters resumed before control returns to the loop.
const MAX_RESUMES_PER_DISPATCH: usize = 128;
const ZERO_TIMESPEC: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 0,
};

/// The part of a reactor that other threads access.
struct WakeQueue {
    event_fd: ProcessOwnedFd,
    pending: StateMutex<PendingWakes>,
}

#[derive(Default)]
struct PendingWakes {
    tokens: VecDeque<u64>,
    /// The reactor is dispatching or has been notified, so a new token needs no eventfd write.
    is_notified: bool,
}

impl WakeQueue {
    fn notify(&self) {
        // An eventfd write fails only when its 64-bit counter is full.
        let _ = rustix::io::write(&self.event_fd, &1u64.to_ne_bytes());
    }
}

struct EventFdWaker {
    wake_queue: Arc<WakeQueue>,
    token: u64,
    generation: Generation,
}

impl Wake for EventFdWaker {
    fn wake(self: Arc<Self>) {
        // The job is the parent process's, and the eventfd's number may have been reused.
        if !self.generation.is_current() {
            return;
        }
        let is_notified = self.wake_queue.pending.with(|pending| {
            pending.tokens.push_back(self.token);
            std::mem::replace(&mut pending.is_notified, true)
        });
        if !is_notified {
            self.wake_queue.notify();
        }
    }
}

#[derive(Default)]
struct Waiters {
    waiters: HashMap<u64, (Py<Waiter>, Option<Instant>)>,
    deadlines: BTreeSet<(Instant, u64)>,
    /// When the timer fires. It is only ever moved earlier, so most waits need no system call.
    timer_deadline: Option<Instant>,
}

#[pyclass(frozen, weakref, module = "rpool._rpool")]
pub struct Reactor {
    event_loop: Py<PyAny>,
    epoll: ProcessOwnedFd,
    timer: ProcessOwnedFd,
    wake_queue: Arc<WakeQueue>,
    registered: StateMutex<Waiters>,
}

#[pymethods]
impl Reactor {
    #[new]
    fn new(event_loop: Py<PyAny>) -> io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let event_fd = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        // Edge-triggered, so that neither needs reading.
        for (fd, token) in [(&event_fd, EVENT_FD_TOKEN), (&timer, TIMER_TOKEN)] {
            epoll::add(
                &epoll,
                fd,
                EventData::new_u64(token),
                EventFlags::IN | EventFlags::ET,
            )?;
        }
        let wake_queue = Arc::new(WakeQueue {
            event_fd: ProcessOwnedFd::new(event_fd),
            pending: StateMutex::default(),
        });
        Ok(Self {
            event_loop,
            epoll: ProcessOwnedFd::new(epoll),
            timer: ProcessOwnedFd::new(timer),
            wake_queue,
            registered: StateMutex::default(),
        })
    }

    fn fileno(&self) -> RawFd {
        self.epoll.as_fd().as_raw_fd()
    }

    /// Resumes the waiters that are ready. The loop calls this when the descriptor is readable.
    fn dispatch(&self, py: Python<'_>) -> PyResult<()> {
        let resumed = self
            .poll_events()
            .map_err(PyErr::from)
            .and_then(|()| self.resume_waiters(py));
        let has_more = self.wake_queue.pending.with(|pending| {
            pending.is_notified = !pending.tokens.is_empty();
            pending.is_notified
        });
        if has_more {
            self.wake_queue.notify();
        }
        resumed
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.event_loop)?;
        self.registered.traverse(|registered| {
            registered
                .waiters
                .values()
                .try_for_each(|(waiter, _)| visit.call(waiter))
        })
    }

    fn __clear__(&self) {
        self.registered
            .set(|registered| registered, Waiters::default());
    }
}

impl Reactor {
    /// The reactor of the running asyncio loop. The loop owns it, and drops it when it closes.
    pub fn for_running_loop(py: Python<'_>) -> PyResult<Bound<'_, Self>> {
        static BY_LOOP: StateMutex<Vec<(usize, Py<PyWeakrefReference>)>> =
            StateMutex::new(Vec::new());

        let event_loop = imported!(py, "asyncio", "get_running_loop")?.call0()?;
        let address = event_loop.as_ptr().addr();
        let reactors = BY_LOOP.with(|reactors| {
            let mut candidates = reactors
                .iter()
                .filter(|(loop_address, _)| *loop_address == address);
            candidates.find_map(|(_, reactor)| reactor.bind(py).upgrade())
        });
        if let Some(reactor) = reactors {
            return Ok(reactor.cast_into()?);
        }
        let reactor = Bound::new(py, Self::new(event_loop.clone().unbind())?)?;
        // Use an empty context, or the loop would keep the first caller's context variables alive.
        let add_reader_call = (
            event_loop.getattr("add_reader")?,
            reactor.get().fileno(),
            reactor.getattr("dispatch")?,
        );
        imported!(py, "contextvars", "Context")?
            .call0()?
            .call_method1("run", add_reader_call)?;
        let weak = PyWeakrefReference::new(&reactor)?.unbind();
        // Dropped outside the lock: another thread may drop its reference to one of them meanwhile.
        let mut live_reactors = Vec::new();
        BY_LOOP.with(|reactors| {
            reactors.retain(|(_, reactor)| {
                let reactor = reactor.bind(py).upgrade();
                reactor.map(|reactor| live_reactors.push(reactor)).is_some()
            });
            reactors.push((address, weak));
        });
        Ok(reactor)
    }

    /// Queues the tokens whose sockets are ready or whose deadlines have expired.
    fn poll_events(&self) -> io::Result<()> {
        let mut buffer = [MaybeUninit::uninit(); MAX_RESUMES_PER_DISPATCH / 2];
        let (events, _) = epoll::wait(&self.epoll, &mut buffer, Some(&ZERO_TIMESPEC))?;
        let tokens = || events.iter().map(|event| event.data.u64());
        let expired = match tokens().any(|token| token == TIMER_TOKEN) {
            true => self.take_expired_tokens()?,
            false => Vec::new(),
        };
        self.wake_queue.pending.with(|pending| {
            pending.is_notified = true;
            pending
                .tokens
                .extend(tokens().filter(|&token| token > TIMER_TOKEN).chain(expired));
        });
        Ok(())
    }

    fn take_expired_tokens(&self) -> io::Result<Vec<u64>> {
        let now = Instant::now();
        self.registered.with(|registered| {
            let later = registered.deadlines.split_off(&(now, u64::MAX));
            let expired = std::mem::replace(&mut registered.deadlines, later);
            registered.timer_deadline = registered.deadlines.first().map(|&(deadline, _)| deadline);
            if let Some(timer_deadline) = registered.timer_deadline {
                self.set_timer(timer_deadline - now)?;
            }
            Ok(expired.into_iter().map(|(_, token)| token).collect())
        })
    }

    fn set_timer(&self, delay: Duration) -> io::Result<()> {
        // Zero would disarm it.
        let delay = delay.max(Duration::from_nanos(1));
        let it_value = delay.try_into().map_err(io::Error::other)?;
        let once = Itimerspec {
            it_interval: ZERO_TIMESPEC,
            it_value,
        };
        timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once)?;
        Ok(())
    }

    fn resume_waiters(&self, py: Python<'_>) -> PyResult<()> {
        for _ in 0..MAX_RESUMES_PER_DISPATCH {
            let Some(token) = self
                .wake_queue
                .pending
                .with(|pending| pending.tokens.pop_front())
            else {
                break;
            };
            if let Some(waiter) = self.deregister(token) {
                Waiter::resume(waiter.bind(py))?;
            }
        }
        Ok(())
    }

    fn register(&self, token: u64, waiter: Py<Waiter>, interest: Interest) -> io::Result<()> {
        if let Some(fd) = interest.fd {
            // One-shot, as a socket moves to other loops and processes without being deregistered.
            let mut flags = EventFlags::ONESHOT;
            flags.set(EventFlags::IN, interest.read);
            flags.set(EventFlags::OUT, interest.write);
            arm_socket(self.epoll.as_fd(), fd, token, flags)?;
        }
        let deadline = interest
            .timeout
            .and_then(|timeout| Instant::now().checked_add(timeout));
        self.registered.with(|registered| {
            registered.waiters.insert(token, (waiter, deadline));
            if let (Some(deadline), Some(timeout)) = (deadline, interest.timeout) {
                registered.deadlines.insert((deadline, token));
                if registered
                    .timer_deadline
                    .is_none_or(|timer_deadline| deadline < timer_deadline)
                {
                    registered.timer_deadline = Some(deadline);
                    return self.set_timer(timeout);
                }
            }
            Ok(())
        })
    }

    fn deregister(&self, token: u64) -> Option<Py<Waiter>> {
        self.registered.with(|registered| {
            let (waiter, deadline) = registered.waiters.remove(&token)?;
            if let Some(deadline) = deadline {
                registered.deadlines.remove(&(deadline, token));
            }
            Some(waiter)
        })
    }
}

/// One job's registration in a reactor.
pub struct Registration {
    pub reactor: Py<Reactor>,
    pub waker: Waker,
    token: u64,
}

impl Registration {
    pub fn new(reactor: Bound<'_, Reactor>) -> Self {
        let token = NEXT_TOKEN.fetch_add(1, Ordering::Relaxed);
        let wake_queue = reactor.get().wake_queue.clone();
        Self {
            reactor: reactor.unbind(),
            waker: Arc::new(EventFdWaker {
                wake_queue,
                token,
                generation: Generation::current(),
            })
            .into(),
            token,
        }
    }

    /// Returns a future that completes when `interest` may be ready, or when the waker is called.
    pub fn wait(&self, py: Python<'_>, interest: Interest) -> PyResult<Py<Waiter>> {
        let waiter = Waiter {
            reactor: self.reactor.clone_ref(py),
            token: self.token,
            blocking: true,
            callback: None,
            cancellation: None,
        };
        let waiter = Py::new(py, waiter)?;
        drop(self.reactor.get().deregister(self.token));
        self.reactor
            .get()
            .register(self.token, waiter.clone_ref(py), interest)?;
        Ok(waiter)
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.reactor.get().deregister(self.token);
    }
}

/// The subset of asyncio's Future protocol that a task uses. It resumes its task directly from the
/// reactor's callback, without `call_soon`.
#[pyclass(module = "rpool._rpool")]
pub struct Waiter {
    reactor: Py<Reactor>,
    token: u64,
    #[pyo3(get, set, name = "_asyncio_future_blocking")]
    blocking: bool,
    /// The callback and the context to run it in.
    callback: Option<(Py<PyAny>, Option<Py<PyAny>>)>,
    /// The cancellation message, which may be `None`.
    cancellation: Option<Py<PyAny>>,
}

impl Waiter {
    fn resume(waiter: &Bound<'_, Self>) -> PyResult<()> {
        let py = waiter.py();
        let callback = waiter.try_borrow_mut()?.callback.take();
        match callback {
            Some((callback, Some(context))) => context
                .call_method1(py, intern!(py, "run"), (callback, waiter))
                .map(drop),
            Some((callback, None)) => callback.call1(py, (waiter,)).map(drop),
            None => Ok(()),
        }
    }
}

#[pymethods]
impl Waiter {
    fn get_loop(&self, py: Python<'_>) -> Py<PyAny> {
        self.reactor.get().event_loop.clone_ref(py)
    }

    #[pyo3(signature = (callback, /, *, context = None))]
    fn add_done_callback(&mut self, callback: Py<PyAny>, context: Option<Py<PyAny>>) {
        self.callback = Some((callback, context));
    }

    fn result(&self, py: Python<'_>) -> PyResult<()> {
        match &self.cancellation {
            None => Ok(()),
            Some(message) if message.is_none(py) => Err(CancelledError::new_err(())),
            Some(message) => Err(CancelledError::new_err((message.clone_ref(py),))),
        }
    }

    fn done(&self) -> bool {
        self.callback.is_none()
    }

    fn cancelled(&self) -> bool {
        self.cancellation.is_some()
    }

    #[pyo3(signature = (msg = None))]
    fn cancel(slf: &Bound<'_, Self>, msg: Option<Py<PyAny>>) -> PyResult<bool> {
        let py = slf.py();
        let mut waiter = slf.try_borrow_mut()?;
        let Some((callback, context)) = waiter.callback.take() else {
            return Ok(false);
        };
        waiter.cancellation = Some(msg.unwrap_or_else(|| py.None()));
        waiter.reactor.get().deregister(waiter.token);
        let event_loop = waiter.get_loop(py);
        drop(waiter);
        let context = [("context", context)].into_py_dict(py)?;
        event_loop.call_method(py, "call_soon", (callback, slf), Some(&context))?;
        Ok(true)
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.reactor)?;
        if let Some((callback, context)) = &self.callback {
            visit.call(callback)?;
            visit.call(context)?;
        }
        Ok(())
    }

    fn __clear__(&mut self) {
        self.callback = None;
    }
}
