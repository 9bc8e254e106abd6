//! A socket in tokio's reactor that is watched for writability only while it is full.
//!
//! A Unix socket reports that it is writable each time its peer reads, which would wake the keeper
//! once more for every message.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::task::{Context, Poll, ready};

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

pub(super) struct RegisteredSocket<T: AsRawFd> {
    socket: AsyncFd<T>,
    /// A duplicate, as epoll accepts each descriptor only once.
    write_registration: Option<AsyncFd<OwnedFd>>,
}

impl<T: AsRawFd + AsFd> AsFd for RegisteredSocket<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.get_ref().as_fd()
    }
}

impl<T: AsRawFd + AsFd> RegisteredSocket<T> {
    /// `socket` must own its descriptor, and never block.
    pub fn new(socket: T) -> io::Result<Self> {
        Ok(Self {
            // SAFETY: the descriptor is open for as long as `socket` lives.
            socket: unsafe { AsyncFd::register_with_interest(socket, Interest::READABLE) }?,
            write_registration: None,
        })
    }

    /// `read` returns a count, and whether it has emptied the socket, which saves the next read.
    pub fn poll_read(
        &mut self,
        context: &mut Context<'_>,
        mut read: impl FnMut(&mut T) -> io::Result<(usize, bool)>,
    ) -> Poll<io::Result<usize>> {
        loop {
            let mut readable = ready!(self.socket.poll_read_ready_mut(context))?;
            if let Ok(result) = readable.try_io(|socket| read(socket.get_mut())) {
                let (count, is_drained) = result?;
                if is_drained {
                    readable.clear_ready();
                }
                return Poll::Ready(Ok(count));
            }
        }
    }

    pub fn poll_write(
        &mut self,
        context: &mut Context<'_>,
        mut write: impl FnMut(&mut T) -> io::Result<usize>,
    ) -> Poll<io::Result<usize>> {
        loop {
            if let Some(registration) = &self.write_registration {
                ready!(registration.poll_write_ready(context))?.clear_ready();
            }
            match write(self.socket.get_mut()) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                result => {
                    self.write_registration = None;
                    return Poll::Ready(result);
                }
            }
            if self.write_registration.is_none() {
                let duplicate = self.as_fd().try_clone_to_owned()?;
                // SAFETY: the registration owns `duplicate`.
                let registration =
                    unsafe { AsyncFd::register_with_interest(duplicate, Interest::WRITABLE) }?;
                self.write_registration = Some(registration);
            }
        }
    }

    /// Whether the peer has shut down both directions. Otherwise the task is woken when it does.
    pub fn poll_is_closed(&self, context: &mut Context<'_>) -> bool {
        matches!(
            self.socket.poll_write_ready(context),
            Poll::Ready(Ok(guard)) if guard.ready().is_write_closed()
        )
    }
}
