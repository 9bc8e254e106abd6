//! Reactor-independent waiting: a pending future reports an [`Interest`], and its driver waits.
//!
//! A pending future has registered a descriptor and a timeout here. [`step`] returns them to the
//! driver, which passes them to `poll(2)`, asyncio, gevent or tokio.

use std::cell::Cell;
use std::future::poll_fn;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

use crate::io::busy_poll;
use crate::io::clock::Timestamp;

/// An `Interest` has one descriptor. A future that waits on a second is also polled at this interval.
const EXTRA_DESCRIPTOR_POLL_INTERVAL: Duration = Duration::from_millis(1);
/// Signals do not unpark a thread, so it wakes at this interval to let signal handlers run.
const MAX_PARK_DURATION: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, Default)]
pub struct Interest {
    /// The descriptor to poll. With none, wait for the waker.
    pub fd: Option<RawFd>,
    pub read: bool,
    pub write: bool,
    /// The maximum time to wait.
    pub timeout: Option<Duration>,
    /// The response is expected sooner than a thread can sleep and be woken.
    pub busy_poll: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WakeReason {
    Ready,
    /// A signal may have arrived: run its handler, then continue or abort.
    Interrupted,
}

pub enum Step<T> {
    Done(T),
    Wait(Interest),
}

thread_local! {
    static PENDING_INTEREST: Cell<Interest> = const { Cell::new(Interest::WAKER) };
}

impl Interest {
    /// Waits only for the waker.
    pub const WAKER: Self = Self {
        fd: None,
        read: false,
        write: false,
        timeout: None,
        busy_poll: false,
    };

    /// Lets signal handlers and other tasks run, and waits for nothing.
    pub const YIELD_NOW: Self = Self {
        timeout: Some(Duration::ZERO),
        ..Self::WAKER
    };

    /// Blocks this thread until the interest may be satisfied.
    pub fn block(self) -> WakeReason {
        let Some(fd) = self.fd else {
            let timeout = self
                .timeout
                .map_or(MAX_PARK_DURATION, |t| t.min(MAX_PARK_DURATION));
            if !timeout.is_zero() {
                thread::park_timeout(timeout);
            }
            return WakeReason::Interrupted;
        };
        let millis = self.timeout.map_or(-1, |timeout| {
            i32::try_from(timeout.as_nanos().div_ceil(1_000_000)).unwrap_or(i32::MAX)
        });
        let early = self
            .busy_poll
            .then(|| busy_poll::poll_until_ready(|| self.poll(fd, 0)))
            .flatten();
        early
            .or_else(|| self.poll(fd, millis))
            .unwrap_or(WakeReason::Ready)
    }

    /// Returns `None` on timeout.
    fn poll(self, fd: RawFd, millis: i32) -> Option<WakeReason> {
        let events =
            if self.read { libc::POLLIN } else { 0 } | if self.write { libc::POLLOUT } else { 0 };
        let mut descriptor = libc::pollfd {
            fd,
            events,
            revents: 0,
        };
        // SAFETY: `descriptor` is one live pollfd. A stale descriptor only yields POLLNVAL.
        match unsafe { libc::poll(&mut descriptor, 1, millis) } {
            -1 => Some(WakeReason::Interrupted),
            0 => None,
            _ => Some(WakeReason::Ready),
        }
    }

    /// Merges this interest into that of the future being polled.
    pub(crate) fn register(self) {
        let pending = PENDING_INTEREST.get();
        let has_two_descriptors = self.fd.zip(pending.fd).is_some_and(|(new, old)| new != old);
        let timeouts = [
            self.timeout,
            pending.timeout,
            has_two_descriptors.then_some(EXTRA_DESCRIPTOR_POLL_INTERVAL),
        ];
        let merged = match (self.fd, pending.fd) {
            (None, _) => pending,
            (new, old) if new == old => Self {
                read: self.read || pending.read,
                write: self.write || pending.write,
                ..self
            },
            _ => self,
        };
        let timeout = timeouts.into_iter().flatten().min();
        PENDING_INTEREST.set(Self { timeout, ..merged });
    }

    /// Yields to the driver once. Early wake-ups happen, so callers check their condition again.
    pub(crate) async fn wait(self) {
        let mut wait = Some(self);
        poll_fn(|_| match wait.take() {
            Some(wait) => {
                wait.register();
                Poll::Pending
            }
            None => Poll::Ready(()),
        })
        .await;
    }

    pub(crate) fn socket(fd: impl AsFd, read: bool, write: bool) -> Self {
        Self {
            fd: Some(fd.as_fd().as_raw_fd()),
            read,
            write,
            ..Self::WAKER
        }
    }
}

/// Polls one of the core's futures once.
pub fn step<F: Future + ?Sized>(future: Pin<&mut F>, waker: &Waker) -> Step<F::Output> {
    let outer = PENDING_INTEREST.take();
    let polled = future.poll(&mut Context::from_waker(waker));
    let pending = PENDING_INTEREST.replace(outer);
    match polled {
        Poll::Ready(value) => Step::Done(value),
        Poll::Pending => Step::Wait(pending),
    }
}

/// A waker that interrupts this thread's [`Interest::block`].
pub fn thread_waker() -> Waker {
    struct Unpark(Thread);

    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }

    Arc::new(Unpark(thread::current())).into()
}

pub fn block_on<F: Future>(future: F) -> F::Output {
    let mut future = pin!(future);
    let waker = thread_waker();
    loop {
        match step(future.as_mut(), &waker) {
            Step::Done(value) => return value,
            Step::Wait(wait) => wait.block(),
        };
    }
}

/// For code in poll style: call this, then return `Poll::Pending`.
pub fn want(fd: impl AsFd, read: bool, write: bool) {
    Interest::socket(fd, read, write).register();
}

/// Returns once `fd` may be readable. It can return early.
pub async fn readable(fd: impl AsFd) {
    Interest::socket(fd, true, false).wait().await;
}

/// Returns once `fd` may be writable. It can return early.
pub async fn writable(fd: impl AsFd) {
    Interest::socket(fd, false, true).wait().await;
}

/// Runs `future`, or returns `None` once `duration` has elapsed.
pub async fn timeout<F: Future>(duration: Duration, future: F) -> Option<F::Output> {
    let mut future = pin!(future);
    let mut deadline = None;
    poll_fn(|context| {
        if let Poll::Ready(value) = future.as_mut().poll(context) {
            return Poll::Ready(Some(value));
        }
        let now = Timestamp::now();
        let remaining = *deadline.get_or_insert(now + duration) - now;
        if remaining.is_zero() {
            return Poll::Ready(None);
        }
        Interest {
            timeout: Some(remaining),
            ..Interest::default()
        }
        .register();
        Poll::Pending
    })
    .await
}

pub async fn sleep(duration: Duration) {
    timeout(duration, std::future::pending::<()>()).await;
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::os::unix::net::UnixStream;

    use super::*;

    async fn read_byte(mut socket: &UnixStream) {
        socket.set_nonblocking(true).unwrap();
        while socket.read(&mut [0]).is_err() {
            readable(socket).await;
        }
    }

    #[test]
    fn future_that_waits_on_two_descriptors_wakes_for_either() {
        for ready_index in 0..2 {
            let pairs = [(); 2].map(|()| UnixStream::pair().unwrap());
            let mut future = pin!(async {
                tokio::select! {
                    biased;
                    () = read_byte(&pairs[0].0) => 0,
                    () = read_byte(&pairs[1].0) => 1,
                }
            });
            let Step::Wait(interest) = step(future.as_mut(), Waker::noop()) else {
                panic!("no descriptor is readable yet");
            };
            (&pairs[ready_index].1).write_all(b"x").unwrap();
            assert!(interest.timeout.is_some());
            interest.block();
            assert_eq!(block_on(future), ready_index);
        }
    }
}
