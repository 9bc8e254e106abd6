//! Frames on a tokio socket.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::registered_socket::RegisteredSocket;
use crate::keeper::protocol::{self, FrameDecoder, protocol_error};

/// A client attaches two descriptors in a row at most.
const MAX_PENDING_DESCRIPTORS: usize = 2;
/// How long a peer may take to send its version, or to finish a frame that it has started.
const IO_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) async fn with_io_timeout<T>(
    future: impl Future<Output = io::Result<T>>,
) -> io::Result<T> {
    let result = tokio::time::timeout(IO_TIMEOUT, future).await;
    result.unwrap_or_else(|_| {
        Err(protocol_error(format!(
            "I/O timeout of {} s expired",
            IO_TIMEOUT.as_secs()
        )))
    })
}

pub(super) struct FrameStream {
    pub socket: RegisteredSocket<UnixStream>,
    pub decoder: FrameDecoder,
    descriptors: VecDeque<OwnedFd>,
}

impl FrameStream {
    pub fn new(socket: tokio::net::UnixStream) -> io::Result<Self> {
        Ok(Self {
            socket: RegisteredSocket::new(socket.into_std()?)?,
            decoder: FrameDecoder::default(),
            descriptors: VecDeque::new(),
        })
    }

    /// Cancel safe: received bytes stay in `decoder`.
    pub async fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        loop {
            if let Some(message) = self.decoder.next_frame()? {
                return Ok(message);
            }
            let is_between_frames = self.decoder.is_empty();
            let read = self.read_available();
            match if is_between_frames {
                read.await?
            } else {
                with_io_timeout(read).await?
            } {
                0 if is_between_frames => return Err(ErrorKind::UnexpectedEof.into()),
                0 => return Err(protocol_error("truncated frame")),
                count => self.decoder.mark_received(count),
            }
        }
    }

    async fn read_available(&mut self) -> io::Result<usize> {
        let mut read = |socket: &mut UnixStream| {
            let buffer = self.decoder.free_space();
            let (count, _, descriptor) = protocol::receive_with_descriptor(socket.as_fd(), buffer)?;
            // A short read has emptied the socket, unless a descriptor ended it.
            let is_drained = count < buffer.len() && descriptor.is_none();
            self.descriptors.extend(descriptor);
            self.descriptors.truncate(MAX_PENDING_DESCRIPTORS);
            Ok((count, is_drained))
        };
        poll_fn(|context| self.socket.poll_read(context, &mut read)).await
    }

    /// The descriptor that was attached to the last frame.
    pub fn take_descriptor(&mut self) -> io::Result<OwnedFd> {
        self.descriptors
            .pop_front()
            .ok_or_else(|| protocol_error("protocol error: no descriptor was received"))
    }

    pub fn send<'a, T: Serialize>(
        &'a mut self,
        message: &T,
        mut descriptor: Option<BorrowedFd<'a>>,
    ) -> impl Future<Output = io::Result<()>> + use<'a, T> {
        let mut frame = Vec::with_capacity(protocol::STATE_BUFFER_SIZE);
        protocol::append_frame(&mut frame, message);
        async move {
            let mut unsent = &frame[..];
            while !unsent.is_empty() {
                let write = |socket: &mut UnixStream| {
                    protocol::send_with_descriptor(socket.as_fd(), unsent, descriptor)
                };
                let count =
                    with_io_timeout(poll_fn(|context| self.socket.poll_write(context, write)))
                        .await?;
                (unsent, descriptor) = (&unsent[count..], None);
            }
            Ok(())
        }
    }
}
