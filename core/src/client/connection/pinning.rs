//! Revealing the backend's pid or the socket, which keeps the session on its connection.

use std::os::fd::{AsFd, AsRawFd, RawFd};

use super::Connection;
use crate::client::lease::Lease;
use crate::io::event_waker::EventWaker;
use crate::io::transport::Socket;
use crate::postgres::error::{Error, Result};
use crate::postgres::request::Request;
use crate::postgres::sql::Sql;

pub(super) fn build_socket_error(error: std::io::Error) -> Error {
    Error::connect(format!("could not duplicate the socket: {error}"))
}

impl Connection {
    /// Acquires a connection if the last was revoked, keeps it until the release, and returns the pid
    /// of its backend.
    pub async fn pin_backend(&mut self) -> Result<i32> {
        self.cancel_handle().backend_pid();
        self.session_mut()?.mark_observed();
        if self.lease().is_none() && !self.is_busy() {
            self.send(Request::Script(Sql::trusted(b"")))?;
            self.finish().await?;
        }
        self.offer();
        Ok(self.info.cancel_key.pid())
    }

    /// The socket, for an application that waits for results or notifications itself. It pins the
    /// connection. While there is none, the descriptor is a placeholder that is never readable.
    pub fn expose_socket(&mut self) -> Result<RawFd> {
        self.cancel_handle().backend_pid();
        self.session_mut()?.mark_observed();
        if let Some(stream) = self.lease().map(Lease::stream_mut)
            && stream.session.ping_if_answered_locally()
        {
            stream.flush();
        }
        let socket = match (self.exposed_socket.take(), self.lease()) {
            (Some(socket), _) => Ok(socket),
            (None, Some(lease)) => Socket::duplicate(&lease.connection().stream.transport),
            (None, None) => EventWaker::new().and_then(Socket::duplicate),
        };
        self.offer();
        Ok(self
            .exposed_socket
            .insert(socket.map_err(build_socket_error)?)
            .as_fd()
            .as_raw_fd())
    }
}
