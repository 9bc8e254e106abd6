//! A logical session, which is attached to one physical connection at a time.

mod cancel;
mod moves;
mod park;
mod pinning;

use std::sync::Arc;
use std::time::Duration;

pub use self::park::ParkError;
use super::attachment::Attachment;
use super::lease::{Lease, LeaseRequest};
use super::migration::MoveCause;
use super::pool::Pool;
use crate::io::clock::Timestamp;
use crate::io::fork::Generation;
use crate::io::transport::Socket;
use crate::io::wait::{Interest, Step};
use crate::pool::CloseReason;
use crate::postgres::analysis::is_disabled_for_test;
use crate::postgres::cancel_handle::CancelHandle;
use crate::postgres::connect::Endpoint;
use crate::postgres::diagnostic::Diagnostic;
use crate::postgres::error::{Error, Result};
use crate::postgres::physical_connection::ConnectionInfo;
use crate::postgres::protocol::{Columns, CommandTag, CopyFormat, Notification, Rows};
use crate::postgres::request::Request;
use crate::postgres::session::{Reply, Session, SettingsLog, TransactionStatus};
use crate::postgres::stream::StreamEvent;

/// How often a blocked request checks whether an earlier cancel request has been delivered.
const CANCEL_POLL_INTERVAL: Duration = Duration::from_millis(1);

/// After a pause this long, an offered connection is checked for an EOF before its next request.
const POLL_THRESHOLD: Duration = Duration::from_millis(1);

#[derive(Debug)]
pub enum Event<'a> {
    Wait(Interest),
    Columns(Columns),
    Rows(Rows<'a>),
    Complete(CommandTag),
    Notice(Diagnostic),
    /// The server expects more data: call `copy_data` or `copy_end`.
    CopyIn,
    CopyOut,
    CopyData(&'a [u8]),
    Done,
}

/// Dropping it releases it, without blocking.
pub struct Connection {
    pool: Pool,
    attachment: Attachment,
    /// That of the current or the last physical connection.
    info: Arc<ConnectionInfo>,
    request: LeaseRequest,
    generation: Generation,
    /// Whether the queued request has caused a move already.
    has_moved: bool,
    cancel_handle: Option<CancelHandle>,
    next_cancel: Timestamp,
    /// A copy of the socket whose number stays the same across moves.
    exposed_socket: Option<Socket>,
}

impl Connection {
    pub(super) fn new(pool: Pool, lease: Box<Lease>, request: LeaseRequest) -> Self {
        let mut connection = Self {
            pool,
            info: Arc::clone(&lease.connection().info),
            attachment: Attachment::Attached(lease),
            request,
            generation: Generation::current(),
            has_moved: false,
            cancel_handle: None,
            next_cancel: Timestamp::default(),
            exposed_socket: None,
        };
        connection.offer();
        connection
    }

    #[inline]
    pub(super) fn with_session<T>(&self, read: impl FnOnce(&Session) -> T) -> T {
        self.attachment.with_session(read)
    }

    #[inline]
    fn session_mut(&mut self) -> Result<&mut Session> {
        if !self.generation.is_current() {
            return Err(Error::inherited());
        }
        self.attachment.take_back();
        match &mut self.attachment {
            Attachment::Attached(lease) => Ok(lease.session_mut()),
            Attachment::Detached(detached) => Ok(&mut detached.session),
            Attachment::Offered(_) => unreachable!("the offer has ended"),
        }
    }

    /// `None` while detached, and in a forked child. It cannot be revoked until the next request ends.
    #[inline]
    pub(super) fn lease(&mut self) -> Option<&mut Lease> {
        if !self.generation.is_current() {
            return None;
        }
        self.attachment.take_back();
        match &mut self.attachment {
            Attachment::Attached(lease) => Some(lease),
            _ => None,
        }
    }

    #[inline]
    pub(super) fn offer(&mut self) {
        if self.generation.is_current() {
            self.attachment.offer(self.cancel_handle.as_ref());
        }
    }

    /// Queues a request. An unfinished earlier one is read to its end and discarded first.
    pub fn send(&mut self, request: Request) -> Result<()> {
        if !self.generation.is_current() {
            return Err(Error::inherited());
        }
        let offered_at = self.attachment.take_back();
        let is_observed = self
            .cancel_handle
            .as_ref()
            .is_some_and(CancelHandle::is_observed);
        if offered_at.is_some()
            && !is_observed
            && !self.is_busy()
            && is_disabled_for_test("attachment")
        {
            self.detach(MoveCause::Revoked);
        }
        let session = self.session_mut()?;
        if is_observed {
            session.mark_observed();
        }
        // A request that is not awaited must still report a connection that is known to be closed.
        let needs_poll = !session.is_busy()
            && match &request {
                Request::Begin(_) => true,
                Request::Commit | Request::Rollback => {
                    session.can_defer_transaction_end(Timestamp::now())
                }
                _ => offered_at.is_some_and(|time| Timestamp::now() - time >= POLL_THRESHOLD),
            };
        if needs_poll
            && let Some(lease) = self.lease()
            && let Err(error) = lease.stream_mut().receive_available()
        {
            self.recover(error)?;
        }
        self.has_moved = false;
        let result = self.session_mut()?.submit(request);
        match self.lease() {
            Some(lease) => lease.evict_conflicting(),
            // A cancel between two requests has no effect.
            None => _ = self.take_pending_cancel(),
        }
        result.inspect_err(|_| self.offer())
    }

    /// Writes the queued request now, unless something blocks it, and returns what to wait for.
    ///
    /// [`Self::next_event`] does this too. It is for callers that hold a lock while they read.
    pub fn dispatch(&mut self) -> Option<Interest> {
        if !self.with_session(Session::can_start) || self.is_cancel_in_flight() {
            return None;
        }
        let lease = self.lease()?;
        lease.start_next().ok()?;
        let stream = lease.stream_mut();
        stream.session.needs_response().then(|| stream.dispatch())
    }

    /// For a caller that is about to block on `interest`: reads a response that arrives sooner than
    /// a thread can sleep. Returns what is left to wait for.
    pub fn poll_response(&mut self, interest: Interest) -> Interest {
        match &mut self.attachment {
            Attachment::Attached(lease) if self.generation.is_current() => {
                lease.stream_mut().poll_response(interest)
            }
            _ => interest,
        }
    }

    /// Whether the server has the whole request, so that it runs without further calls.
    pub fn is_request_sent(&self) -> bool {
        self.with_session(Session::is_request_sent)
    }

    /// The request's next event. It never blocks; `Done` and an error both end the request.
    pub fn next_event(&mut self) -> Result<Event<'_>> {
        let reply = match self.advance() {
            Ok(StreamEvent::Wait(interest)) => return Ok(Event::Wait(interest)),
            Ok(StreamEvent::CopyDataRequested) => return Ok(Event::CopyIn),
            Ok(StreamEvent::Idle | StreamEvent::Reply(Reply::Done)) => Reply::Done,
            Ok(StreamEvent::Reply(reply)) => reply,
            Err(error) => {
                self.offer();
                return Err(error);
            }
        };
        Ok(match reply {
            Reply::Columns(columns) => Event::Columns(columns),
            Reply::Rows(range, count) => Event::Rows(self.session_mut()?.rows(range, count)),
            Reply::Complete(tag) => Event::Complete(tag),
            Reply::Notice(notice) => Event::Notice(notice),
            Reply::CopyOut => Event::CopyOut,
            Reply::CopyData(range) => Event::CopyData(self.session_mut()?.bytes(range)),
            Reply::Done => {
                self.offer();
                Event::Done
            }
        })
    }

    #[inline]
    fn advance(&mut self) -> Result<StreamEvent> {
        loop {
            let can_start = self.session_mut()?.can_start();
            let is_blocked = can_start && self.is_cancel_in_flight();
            let Some(lease) = self.lease() else {
                match self.reattach()? {
                    Step::Wait(interest) => return Ok(StreamEvent::Wait(interest)),
                    Step::Done(true) => continue,
                    Step::Done(false) => return Ok(StreamEvent::Idle),
                }
            };
            if can_start
                && !is_blocked
                && let Err(cause) = lease.start_next()
            {
                self.detach(cause);
                continue;
            }
            let stream = lease.stream_mut();
            let event = if is_blocked {
                stream.poll().map(|_| {
                    StreamEvent::Wait(Interest {
                        timeout: Some(CANCEL_POLL_INTERVAL),
                        ..Interest::socket(&stream.transport, true, false)
                    })
                })
            } else if can_start && !stream.session.is_busy() {
                Ok(StreamEvent::Idle)
            } else if stream.session.is_only_guarded() {
                stream.receive_available().map(|()| StreamEvent::Idle)
            } else {
                stream.advance()
            };
            match event {
                Ok(StreamEvent::Wait(interest)) => {
                    return Ok(StreamEvent::Wait(self.repeat_cancel_if_abandoned(interest)));
                }
                Ok(StreamEvent::Idle) if self.is_busy() => {}
                Ok(event) => return Ok(event),
                Err(error) => self.recover(error)?,
            }
        }
    }

    /// Whether it occupies a slot of its pool that no other borrower can get.
    pub fn holds_slot(&self) -> bool {
        matches!(self.attachment, Attachment::Attached(_)) && self.generation.is_current()
    }

    /// The format of the COPY that the last `Event::CopyIn` or `Event::CopyOut` announced.
    pub fn get_copy_format(&self) -> CopyFormat {
        self.with_session(Session::get_copy_format)
            .unwrap_or_default()
    }

    pub fn copy_data(&mut self, data: &[u8]) -> Result<()> {
        self.session_mut()?.copy_data(data)
    }

    pub fn copy_end(&mut self, failure: Option<&str>) -> Result<()> {
        self.session_mut()?.copy_end(failure)
    }

    pub fn take_notification(&mut self) -> Option<Notification> {
        // An unread notification pins the connection.
        if !self.holds_slot() {
            return None;
        }
        let notification = self.session_mut().ok()?.take_notification();
        self.offer();
        notification
    }

    /// The interest in an asynchronous message, such as a notification.
    pub fn readable(&self, timeout: Option<Duration>) -> Interest {
        let interest = match &self.attachment {
            Attachment::Attached(lease) => {
                Interest::socket(&lease.connection().stream.transport, true, false)
            }
            _ => Interest::WAKER,
        };
        Interest {
            timeout,
            ..interest
        }
    }

    /// Queues the statements of `log`. They run before the next request, or in [`Self::next_event`].
    pub fn replay_settings(&mut self, log: &SettingsLog) -> Result<()> {
        self.session_mut()?.replay_settings(log);
        Ok(())
    }

    pub fn status(&self) -> TransactionStatus {
        self.with_session(Session::status)
    }

    pub fn is_busy(&self) -> bool {
        match &self.attachment {
            Attachment::Attached(lease) => lease.session().is_busy(),
            Attachment::Offered(offer) => offer.is_abandoned && self.with_session(Session::is_busy),
            Attachment::Detached(detached) => detached.session.needs_connection(),
        }
    }

    pub fn is_lost(&self) -> bool {
        matches!(&self.attachment, Attachment::Attached(lease) if lease.session().is_lost())
    }

    /// A setting that the server reports, such as `TimeZone`.
    pub fn parameter(&self, name: &str) -> Option<&str> {
        self.attachment.parameters().get(name)
    }

    /// Changes with any reported setting that affects how values are written.
    pub fn settings_epoch(&self) -> u64 {
        self.attachment.parameters().hash()
    }

    /// Identifies the physical connection, also across processes and server restarts.
    pub fn physical_id(&self) -> u64 {
        self.info.id
    }

    /// As libpq reports it: 150004 for 15.4.
    pub fn server_version(&self) -> u32 {
        self.attachment.parameters().get_server_version()
    }

    pub fn endpoint(&self) -> &Endpoint {
        &self.info.endpoint
    }

    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    /// Releases it, and closes its physical connection.
    pub fn retire(mut self) {
        self.lease()
            .into_iter()
            .for_each(|lease| lease.report.close_reason = Some(CloseReason::Discarded));
    }

    /// Releases a connection that its borrower leaked.
    pub fn reclaim(mut self) {
        self.lease()
            .into_iter()
            .for_each(|lease| lease.report.was_reclaimed = true);
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // An offered lease and its slot own each other.
        self.lease();
        self.detach_cancel_handle();
    }
}
