//! Non-blocking sockets, plain or with TLS.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

use openssl::ssl::SslStream;
use rustix::net::{RecvFlags, SendFlags, Shutdown};

use crate::io::fork::{self, Generation};

/// A socket that never blocks, never raises SIGPIPE, and is closed in forked children.
#[derive(Debug)]
pub struct Socket {
    /// Empty only while being dropped.
    fd: Option<OwnedFd>,
    generation: Generation,
}

impl Socket {
    /// Wraps the descriptor that `open` creates, atomically with respect to forks. `open` must not block.
    pub fn open(open: impl FnOnce() -> io::Result<OwnedFd>) -> io::Result<Self> {
        let generation = Generation::current();
        Ok(Self {
            fd: Some(fork::open_tracked(open)?),
            generation,
        })
    }

    pub fn duplicate(source: impl AsFd) -> io::Result<Self> {
        Self::open(|| source.as_fd().try_clone_to_owned())
    }

    /// Makes this descriptor's number refer to the same file as `source`.
    pub fn redirect(&mut self, source: impl AsFd) -> io::Result<()> {
        Ok(rustix::io::dup3(
            source,
            self.fd.as_mut().expect("the socket is open"),
            rustix::io::DupFlags::CLOEXEC,
        )?)
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_ref().expect("the socket is open").as_fd()
    }
}

impl Read for Socket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(rustix::net::recv(self, buffer, RecvFlags::DONTWAIT)?.0)
    }
}

impl Write for Socket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(rustix::net::send(
            self,
            bytes,
            SendFlags::DONTWAIT | SendFlags::NOSIGNAL,
        )?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        match self.fd.take() {
            Some(fd) if self.generation.is_current() => fork::close_tracked(fd),
            // The fork closed it, and its number may have been reused.
            inherited => std::mem::forget(inherited),
        }
    }
}

#[derive(Debug)]
pub enum Transport {
    Plain(Socket),
    Tls(Box<SslStream<Socket>>),
}

impl Transport {
    /// Shuts the socket down in every process that has a copy. It may be closed already.
    pub fn shut_down(&self, how: Shutdown) {
        let _ = rustix::net::shutdown(self, how);
    }
}

impl AsFd for Transport {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Plain(socket) => socket.as_fd(),
            Self::Tls(stream) => stream.get_ref().as_fd(),
        }
    }
}

impl AsRawFd for Transport {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

impl Read for Transport {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self {
            Self::Plain(socket) => socket.read(buffer),
            Self::Tls(stream) => stream.read(buffer),
        }
    }
}

impl Write for Transport {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self {
            Self::Plain(socket) => socket.write(bytes),
            Self::Tls(stream) => stream.write(bytes),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
