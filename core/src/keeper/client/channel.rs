//! A client's socket to the keeper. It carries one lease at a time, which ends when it closes.

use std::io::{self, ErrorKind};
use std::marker::PhantomData;

use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{AddressFamily, ReturnFlags, SocketAddrUnix, SocketFlags, SocketType};
use serde::de::DeserializeOwned;
use tokio::sync::OwnedSemaphorePermit;

use crate::io::clock::Timestamp;
use crate::io::event_waker::EventWaker;
use crate::io::shared_word::SharedWord;
use crate::io::transport::Socket;
use crate::io::wait;
use crate::keeper::protocol::{
    self, DELIVERY_TIMEOUT, FrameDecoder, KeeperRequest, KeeperResponse, MAX_STATE_BYTES,
    STATE_BUFFER_SIZE,
};
use crate::pool::{AcquireError, CloseReason, LeaseStatus, Transferable};

/// How long the keeper may take to respond, in addition to any wait that the request allows.
pub const RESPONSE_TIMEOUT: Duration = Duration::from_secs(5);
/// A Unix socket whose backlog is full cannot be polled.
const BACKLOG_RETRY_DELAY: Duration = Duration::from_millis(5);

pub enum KeeperError<C: Transferable> {
    /// No keeper is reachable, so the borrower may connect directly.
    Unavailable(String),
    /// A keeper is running, but this process cannot make the request.
    Refused(String),
    UnknownToken,
    Acquire(AcquireError<C::Error>),
}

impl<C: Transferable> From<io::Error> for KeeperError<C> {
    fn from(error: io::Error) -> Self {
        Self::Unavailable(error.to_string())
    }
}

/// Bounds an exchange with a keeper that may be stopped or hung.
pub(super) async fn with_response_timeout<C: Transferable, T>(
    allowed_wait: Duration,
    future: impl Future<Output = Result<T, KeeperError<C>>>,
) -> Result<T, KeeperError<C>> {
    with_timeout(allowed_wait.saturating_add(RESPONSE_TIMEOUT), future).await
}

pub(super) async fn with_timeout<C: Transferable, T>(
    timeout: Duration,
    future: impl Future<Output = Result<T, KeeperError<C>>>,
) -> Result<T, KeeperError<C>> {
    wait::timeout(timeout, future).await.unwrap_or_else(|| {
        let message = format!(
            "the keeper did not respond within {:.3} s",
            timeout.as_secs_f64()
        );
        Err(KeeperError::Acquire(AcquireError::Timeout(message)))
    })
}

#[derive(Default)]
struct BytesQueue {
    bytes: Vec<u8>,
    sent_count: usize,
}

pub struct Channel<C> {
    socket: Socket,
    decoder: FrameDecoder,
    unsent: BytesQueue,
    received_socket: Option<Socket>,
    /// False while a response is pending, and permanently once one was missed.
    is_synchronized: bool,
    pub(super) borrow_deadline: Option<Timestamp>,
    /// That of its revocable leases, which the keeper has mapped too.
    pub status: Option<Arc<LeaseStatus>>,
    pub(super) permit: Option<OwnedSemaphorePermit>,
    connector: PhantomData<fn(C)>,
}

impl<C: Transferable> Channel<C> {
    /// The keeper must run as this user, unless `allows_other_user`.
    pub(super) async fn connect(
        path: &Path,
        allows_other_user: bool,
    ) -> Result<Self, KeeperError<C>> {
        let connect = async {
            let socket = connect_socket(path).await?;
            if !allows_other_user {
                // Before any password is sent.
                protocol::get_peer(socket.as_fd())?.check_same_user()?;
            }
            io::Result::Ok(socket)
        };
        let socket = connect.await.map_err(|error| match error.kind() {
            ErrorKind::PermissionDenied => KeeperError::Unavailable(format!(
                "it is another user's, and serves only its own: {error}"
            )),
            _ => error.into(),
        })?;
        let mut channel = Self {
            socket,
            decoder: FrameDecoder::default(),
            unsent: BytesQueue::default(),
            borrow_deadline: None,
            received_socket: None,
            is_synchronized: true,
            status: None,
            permit: None,
            connector: PhantomData,
        };
        channel.decoder.reserve(STATE_BUFFER_SIZE);
        protocol::append_frame(&mut channel.unsent.bytes, &protocol::version_string::<C>());
        protocol::check_version::<C>(&channel.read_response::<String>().await?)?;
        Ok(channel)
    }

    pub(super) fn is_reusable(&self) -> bool {
        self.is_synchronized && self.unsent.bytes.is_empty()
    }

    /// Queues `request`, and sends as much of it as fits without waiting.
    pub(super) fn send_message(&mut self, request: &KeeperRequest) -> io::Result<()> {
        if !self.is_synchronized {
            return Err(protocol::protocol_error("an earlier response was not read"));
        }
        protocol::append_frame(&mut self.unsent.bytes, request);
        self.flush().inspect_err(|_| self.is_synchronized = false)
    }

    /// Lets the keeper observe this channel's leases, and wake `waker` to revoke them.
    pub(super) async fn share_status(&mut self, waker: &EventWaker) -> io::Result<()> {
        if self.status.is_none() {
            let (word, file) = SharedWord::create()?;
            self.send_descriptor(&KeeperRequest::ShareStatus, file.as_fd())
                .await?;
            self.send_descriptor(&KeeperRequest::ShareWaker, waker.as_fd())
                .await?;
            self.status = Some(Arc::new(LeaseStatus::Shared(word)));
        }
        Ok(())
    }

    async fn send_descriptor(
        &mut self,
        request: &KeeperRequest,
        descriptor: BorrowedFd<'_>,
    ) -> io::Result<()> {
        self.flush_all().await?;
        protocol::append_frame(&mut self.unsent.bytes, request);
        loop {
            match protocol::send_with_descriptor(
                self.socket.as_fd(),
                &self.unsent.bytes,
                Some(descriptor),
            ) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    wait::writable(&self.socket).await
                }
                result => break self.unsent.sent_count = result?,
            }
        }
        self.flush_all().await
    }

    fn flush(&mut self) -> io::Result<()> {
        let BytesQueue { bytes, sent_count } = &mut self.unsent;
        while *sent_count < bytes.len() {
            match protocol::send_with_descriptor(self.socket.as_fd(), &bytes[*sent_count..], None) {
                Ok(count) => *sent_count += count,
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(()),
                Err(error) => return Err(error),
            }
        }
        bytes.clear();
        *sent_count = 0;
        Ok(())
    }

    pub(super) async fn flush_all(&mut self) -> io::Result<()> {
        loop {
            self.flush()?;
            if self.unsent.bytes.is_empty() {
                return Ok(());
            }
            wait::writable(&self.socket).await;
        }
    }

    pub(super) async fn send_request(
        &mut self,
        request: &KeeperRequest,
    ) -> Result<KeeperResponse<C::Error>, KeeperError<C>> {
        self.send_message(request)?;
        match self.read_response().await? {
            KeeperResponse::Failed(error) => Err(KeeperError::Acquire(error)),
            KeeperResponse::UnknownToken => Err(KeeperError::UnknownToken),
            response => Ok(response),
        }
    }

    async fn read_response<T: DeserializeOwned>(&mut self) -> Result<T, KeeperError<C>> {
        self.is_synchronized = false;
        self.flush_all().await?;
        wait::readable(&self.socket).await;
        loop {
            if !self.receive()? {
                wait::readable(&self.socket).await;
            } else if let Some(response) = self.decoder.next_frame()? {
                self.is_synchronized = true;
                return Ok(response);
            }
        }
    }

    /// Reads once. Returns false if no data was available.
    fn receive(&mut self) -> Result<bool, KeeperError<C>> {
        let mut received = None;
        let socket = Socket::open(|| {
            let (count, flags, fd) =
                protocol::receive_with_descriptor(self.socket.as_fd(), self.decoder.free_space())?;
            received = Some((count, flags));
            fd.ok_or(ErrorKind::NotFound.into())
        });
        match (received, socket) {
            (None, Err(error)) if error.kind() != ErrorKind::WouldBlock => Err(error.into()),
            (None, _) => Ok(false),
            (Some((0, _)), _) => Err(KeeperError::Unavailable("it closed its socket".into())),
            (Some((_, flags)), _) if flags.contains(ReturnFlags::CTRUNC) => Err(KeeperError::Refused(
                "could not receive a connection from the keeper: too many open files in this process".into(),
            )),
            (Some((count, _)), socket) => {
                self.decoder.mark_received(count);
                self.received_socket = socket.ok().or(self.received_socket.take());
                Ok(true)
            }
        }
    }

    pub(super) async fn import_connection(
        &mut self,
        connector: &C,
        response: KeeperResponse<C::Error>,
    ) -> Result<Box<C::Resource>, KeeperError<C>> {
        let (KeeperResponse::Connection(state), Some(socket)) =
            (response, self.received_socket.take())
        else {
            return Err(self.unexpected_response());
        };
        if self
            .borrow_deadline
            .is_some_and(|deadline| Timestamp::now() >= deadline + DELIVERY_TIMEOUT)
            && self
                .send_request(&KeeperRequest::ConfirmLease)
                .await
                .is_err()
        {
            return Err(KeeperError::Acquire(AcquireError::Timeout(
                "borrow_timeout expired before this process read its connection from the keeper"
                    .into(),
            )));
        }
        // After an error the keeper still counts the lease, which only closing the channel ends.
        let resource = connector
            .import_resource(socket, &state)
            .map(Box::new)
            .inspect_err(|_| self.is_synchronized = false)?;
        if connector.needs_shared_state(&resource) {
            let KeeperResponse::SharedState(state) =
                self.send_request(&KeeperRequest::GetSharedState).await?
            else {
                return Err(self.unexpected_response());
            };
            connector
                .import_shared_state(&resource, &state)
                .inspect_err(|_| self.is_synchronized = false)?;
        }
        Ok(resource)
    }

    pub(super) fn unexpected_response(&mut self) -> KeeperError<C> {
        self.is_synchronized = false;
        KeeperError::Unavailable("it sent an unexpected response".into())
    }

    /// Exchanges the borrowed resource, which failed validation, for another.
    pub async fn reject(
        &mut self,
        connector: &C,
        reason: CloseReason,
        timeout: Duration,
    ) -> Result<Box<C::Resource>, KeeperError<C>> {
        with_response_timeout(timeout, async {
            let response = self.send_request(&KeeperRequest::Reject(reason)).await?;
            self.import_connection(connector, response).await
        })
        .await
    }

    pub async fn park(&mut self, state: Vec<u8>) -> Result<String, KeeperError<C>> {
        if state.len() > MAX_STATE_BYTES {
            return Err(KeeperError::Refused(format!(
                "cannot park: the connection's state of {} bytes exceeds the limit of \
                 {MAX_STATE_BYTES}; read its notifications first",
                state.len()
            )));
        }
        let request = KeeperRequest::Park(state);
        match with_response_timeout(Duration::ZERO, self.send_request(&request)).await? {
            KeeperResponse::Parked { token } => Ok(token),
            _ => Err(self.unexpected_response()),
        }
    }

    pub fn evict_conflicting(&mut self) {
        // An unreachable keeper has no idle connections.
        let _ = self.send_message(&KeeperRequest::EvictConflicting);
    }
}

async fn connect_socket(path: &Path) -> io::Result<Socket> {
    let address = SocketAddrUnix::new(path)?;
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = Socket::open(|| {
        Ok(rustix::net::socket_with(
            AddressFamily::UNIX,
            SocketType::STREAM,
            flags,
            None,
        )?)
    })?;
    loop {
        match rustix::net::connect(&socket, &address) {
            Err(Errno::AGAIN) => wait::sleep(BACKLOG_RETRY_DELAY).await,
            connected => break connected?,
        }
    }
    Ok(socket)
}
