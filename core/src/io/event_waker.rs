//! A waker with a descriptor, for drivers that can wait only for descriptors.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Wake, Waker};

use rustix::event::{EventfdFlags, eventfd};

use tokio::io::unix::AsyncFd;

use super::transport::Socket;
use super::wait::{self, Interest, Step};

pub struct EventWaker(Socket);

impl Wake for EventWaker {
    fn wake(self: Arc<Self>) {
        // It fails only if the counter is full, and then the descriptor is readable already.
        let _ = rustix::io::write(&self.0, &1_u64.to_ne_bytes());
    }
}

impl AsFd for EventWaker {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl EventWaker {
    /// For the descriptor of another process's waker. Fails if writing to it could block.
    pub fn import(socket: Socket) -> io::Result<Arc<Self>> {
        match rustix::fs::fcntl_getfl(&socket)?.contains(rustix::fs::OFlags::NONBLOCK) {
            true => Ok(Arc::new(Self(socket))),
            false => Err(io::Error::other("the waker's descriptor is blocking")),
        }
    }

    /// Makes the descriptor unreadable until the next wake.
    fn clear(&self) {
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }

    pub fn new() -> io::Result<Arc<Self>> {
        let open = || Ok(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        Ok(Arc::new(Self(Socket::open(open)?)))
    }

    /// Like [`wait::step`], but the interest always has a descriptor.
    pub fn step<F: Future + ?Sized>(self: &Arc<Self>, future: Pin<&mut F>) -> Step<F::Output> {
        self.clear();
        match wait::step(future, &Waker::from(Arc::clone(self))) {
            Step::Wait(Interest {
                fd: None, timeout, ..
            }) => Step::Wait(Interest {
                timeout,
                ..Interest::socket(&self.0, true, false)
            }),
            step => step,
        }
    }
}

/// The wakes of an [`EventWaker`], for a task on the background thread.
pub struct Wakes<'a> {
    waker: &'a EventWaker,
    /// Every write is an edge for epoll, so a lasting registration needs no system call but the wait.
    registration: io::Result<AsyncFd<BorrowedFd<'a>>>,
}

impl<'a> Wakes<'a> {
    pub fn new(waker: &'a EventWaker) -> Self {
        let interest = tokio::io::Interest::READABLE;
        // SAFETY: the descriptor is borrowed for as long as it is registered.
        let registration = unsafe { AsyncFd::register_with_interest(waker.as_fd(), interest) };
        Self {
            waker,
            registration: registration.map_err(Into::into),
        }
    }

    /// It can return early.
    pub async fn next(&mut self) {
        if let Ok(registration) = &self.registration
            && let Ok(mut guard) = registration.readable().await
        {
            return guard.clear_ready();
        }
        wait::readable(self.waker).await;
        self.waker.clear();
    }
}
