//! TLS state cannot be passed with a descriptor, so the keeper lends one end of a socket pair and
//! copies bytes between the other end and the server.

use std::future::poll_fn;
use std::io::{self, ErrorKind, Read, Write};
use std::ops::Range;
use std::os::unix::net::UnixStream;
use std::task::{Context, Poll, ready};

use rustix::net::Shutdown;

use super::registered_socket::RegisteredSocket;
use crate::io::transport::{Socket, Transport};

/// The buffer for each direction. While it is full the relay does not read, which is back-pressure.
const BUFFER_SIZE: usize = 16 * 1024;
/// Bounds one poll, so that other connections are not starved.
const MAX_BUFFERS_PER_POLL: usize = 32;

/// Replaces a TLS transport with a plain one, through a relay that lasts as long as the connection.
pub(super) fn ensure_plain(transport: &mut Transport) -> io::Result<()> {
    if matches!(transport, Transport::Plain(_)) {
        return Ok(());
    }
    let wrap = |end: UnixStream| Socket::open(|| Ok(end.into())).map(Transport::Plain);
    let (lent_end, relay_end) = UnixStream::pair()?;
    let mut client = RegisteredSocket::new(wrap(relay_end)?)?;
    let mut server = RegisteredSocket::new(std::mem::replace(transport, wrap(lent_end)?))?;
    let (mut upstream, mut downstream) = (RelayBuffer::new(), RelayBuffer::new());
    let mut has_client_closed = false;
    tokio::spawn(poll_fn(move |context| {
        if !has_client_closed
            && upstream
                .poll_copy(context, &mut client, &mut server)
                .is_ready()
        {
            has_client_closed = true;
            let _ = rustix::net::shutdown(&server, Shutdown::Write);
        }
        // The lent end was shut down, so do not wait for a server that may never respond.
        if client.poll_is_closed(context) {
            Poll::Ready(())
        } else {
            downstream
                .poll_copy(context, &mut server, &mut client)
                .map(drop)
        }
    }));
    Ok(())
}

struct RelayBuffer {
    buffer: Box<[u8]>,
    pending: Range<usize>,
}

impl RelayBuffer {
    fn new() -> Self {
        Self {
            buffer: vec![0; BUFFER_SIZE].into(),
            pending: 0..0,
        }
    }

    /// Ready at the end of `from`, or on an error of either side.
    fn poll_copy(
        &mut self,
        context: &mut Context<'_>,
        from: &mut RegisteredSocket<Transport>,
        to: &mut RegisteredSocket<Transport>,
    ) -> Poll<io::Result<()>> {
        for _ in 0..MAX_BUFFERS_PER_POLL {
            if self.pending.is_empty() {
                let read = |from: &mut Transport| {
                    let count = from.read(&mut self.buffer)?;
                    // TLS returns one record at a time.
                    Ok((
                        count,
                        count < BUFFER_SIZE && matches!(from, Transport::Plain(_)),
                    ))
                };
                match ready!(from.poll_read(context, read))? {
                    0 => return Poll::Ready(Ok(())),
                    count => self.pending = 0..count,
                }
            }
            match ready!(to.poll_write(context, |to| to.write(&self.buffer[self.pending.clone()])))?
            {
                0 => return Poll::Ready(Err(ErrorKind::WriteZero.into())),
                count => self.pending.start += count,
            }
        }
        context.waker().wake_by_ref();
        Poll::Pending
    }
}
