//! One connection's protocol, as a state machine without I/O.
//!
//! The owner sends [`Session::output`] to the server, copies the server's bytes into
//! [`Session::free_space`], and calls [`Session::advance`] for the replies. Between requests, and
//! during a reset, the whole state can be serialized.

mod borrower;
mod catalog_link;
mod column_types;
mod deferral;
mod internal;
mod migration;
mod parameters;
mod pins;
mod pipeline;
mod query;
mod settings_log;
mod start;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use self::borrower::{BorrowerState, Residue};
use self::catalog_link::CatalogLink;
pub(crate) use self::catalog_link::{CatalogOutage, CatalogSnapshot, FRESHNESS_BOUND, Fingerprint};
pub(crate) use self::deferral::KnownSettings;
pub(crate) use self::internal::{CapturePlan, SettingValues, VALIDATION_TIMEOUT};
use self::internal::{InternalCommands, LoginState};
pub(crate) use self::internal::{Mode, Retirement, Step, ValidationError};
pub(crate) use self::parameters::ParameterStatuses;
pub use self::pins::PinReason;
use self::query::{InFlightQuery, Visibility};
pub use self::settings_log::SettingsLog;
pub use self::start::Prerequisite;
use super::analysis::StatementKind;
use super::diagnostic::Diagnostic;
use super::error::{Error, Result};
use super::protocol::{
    Body, Columns, CommandTag, Message, Notification, ReadBuffer, Rows, WriteBuffer,
};
use super::request::Request;
use super::statement_cache::StatementCache;
use crate::io::clock::Timestamp;

/// A connection that responded within this time is presumed alive if its socket has no EOF.
const ALIVE_BYPASS_WINDOW: Duration = Duration::from_secs(1);
/// Only a server on the same host responds within this time.
const LOW_LATENCY_THRESHOLD: Duration = Duration::from_micros(80);

/// `round_trip` includes the fastest statement's execution, and its client's wake-up.
const BUSY_POLL_THRESHOLD: Duration = Duration::from_micros(300);

/// libpq's wording, which frameworks match.
const CLOSED_MESSAGE: &str = "server closed the connection unexpectedly\n\tThis probably means the server \
                      terminated abnormally\n\tbefore or while processing the request.";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum TransactionStatus {
    Idle,
    Open,
    Failed,
}

/// A response for the borrower. Ranges are valid until more bytes are received.
#[derive(Debug)]
pub enum Reply {
    Columns(Columns),
    Rows(Range<usize>, usize),
    Complete(CommandTag),
    Notice(Diagnostic),
    CopyOut,
    CopyData(Range<usize>),
    Done,
}

/// The counts for one lease.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct SessionCounters {
    pub cache_hits: u64,
    pub cache_misses: u64,
    pub cache_retries: u64,
    pub moves: u64,
    pub round_trips: u64,
}

enum ReadError {
    /// The request ends with this error.
    Request(Error),
    /// The server violated the protocol.
    Malformed(String),
}

type ReadResult<T> = std::result::Result<T, ReadError>;

fn unexpected_message(kind: u8) -> ReadError {
    ReadError::Malformed(format!(
        "malformed or unexpected message '{}'",
        kind.escape_ascii()
    ))
}

/// Why rpool runs a request of its own in the borrower's session.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    /// A deferred BEGIN or savepoint command that cannot share a round trip with the next request.
    Begin,
    DiscardPlans,
    /// Precedes a move, which would lose a write that the analysis did not predict.
    CheckWrites,
    CheckPins,
    ReadColumnTypes,
    /// Fails if a function would use a column's former type.
    CheckColumnTypes,
    /// A part of the borrower's state on another connection.
    Replay,
    FailTransaction,
    /// Ends the implicit transaction of a pipeline.
    Sync,
}

struct HiddenRequest {
    request: Request,
    purpose: Purpose,
}

#[derive(Serialize, Deserialize)]
pub struct Session {
    read_buffer: ReadBuffer,
    write_buffer: WriteBuffer,
    /// As the server last reported it.
    status: TransactionStatus,
    is_broken: bool,
    /// A borrower sent a cancel request before it parked the transaction.
    was_cancelled: bool,
    last_alive: Timestamp,
    round_trip: Duration,
    parameters: ParameterStatuses,
    cache: StatementCache,
    pub(crate) login: LoginState,
    pub(crate) catalog_link: CatalogLink,
    residue: Residue,
    borrower: BorrowerState,
    #[serde(with = "serde_bytes")]
    deferred_begin: Option<Vec<u8>>,
    /// The SAVEPOINT and RELEASE commands that precede the next request.
    deferred_savepoints: Vec<Vec<u8>>,
    #[serde(skip)]
    pub(crate) known_settings: Option<Arc<KnownSettings>>,
    notifications: VecDeque<Notification>,
    internal: InternalCommands,
    counters: SessionCounters,
    #[serde(skip)]
    pub(crate) allows_busy_poll: bool,
    /// A pipeline has left its implicit transaction open.
    #[serde(skip)]
    is_unsynced: bool,
    /// Replies that no message of the server's triggers.
    #[serde(skip)]
    local_replies: VecDeque<Reply>,
    #[serde(skip)]
    in_flight: Option<InFlightQuery>,
    /// These run before `queued`.
    #[serde(skip)]
    hidden_requests: VecDeque<HiddenRequest>,
    #[serde(skip)]
    queued: Option<Request>,
}

impl Session {
    /// The session of a connection that has just logged in. `random` must be unguessable.
    pub fn new(
        parameter_statuses: &[(String, String)],
        cache_size: usize,
        random: [u64; 3],
    ) -> Self {
        let mut parameters = ParameterStatuses::default();
        parameter_statuses
            .iter()
            .for_each(|(name, value)| parameters.set(name, value));
        Self {
            read_buffer: ReadBuffer::default(),
            write_buffer: WriteBuffer::default(),
            status: TransactionStatus::Idle,
            is_broken: false,
            was_cancelled: false,
            last_alive: Timestamp::default(),
            round_trip: Duration::from_secs(3600),
            parameters,
            cache: StatementCache::new(cache_size, random),
            login: LoginState::default(),
            catalog_link: CatalogLink::default(),
            residue: Residue::default(),
            borrower: BorrowerState::default(),
            deferred_begin: None,
            deferred_savepoints: Vec::new(),
            known_settings: None,
            notifications: VecDeque::new(),
            internal: InternalCommands::default(),
            counters: SessionCounters::default(),
            allows_busy_poll: false,
            is_unsynced: false,
            local_replies: VecDeque::new(),
            in_flight: None,
            hidden_requests: VecDeque::new(),
            queued: None,
        }
    }

    /// Queues a request. One that is still running is first read to its end and discarded.
    pub fn submit(&mut self, request: Request) -> Result<()> {
        self.check_alive()?;
        if let Request::Query(query) = &request
            && query.sql.kind() == StatementKind::Copy
            && !(query.params.is_empty() && query.more_params.is_empty())
        {
            return Err(Error::Value("COPY takes no parameters".into()));
        }
        if let Some(Request::Begin(_)) = self.queued.take() {
            // Replacing it would let `request` autocommit.
            return Err(Error::Usage("BEGIN has not finished".into()));
        }
        self.discard_in_flight();
        self.local_replies.clear();
        match (request, self.find_replayed_begin()) {
            // The transaction exists on no server, so this succeeds while the pool is exhausted.
            (Request::Rollback, Some(index)) => self.hidden_requests.truncate(index),
            (request, _) => self.queued = Some(request),
        }
        Ok(())
    }

    /// Reads up to the next reply. `None` means that it needs more bytes, or has nothing to do.
    pub fn advance(&mut self, now: Timestamp) -> Result<Option<Reply>> {
        self.check_alive()?;
        self.read_messages(now).map_err(|error| match error {
            ReadError::Request(error) => error,
            ReadError::Malformed(description) => self.mark_broken(Error::lost(format!(
                "lost synchronization with server: got {description}"
            ))),
        })
    }

    fn read_messages(&mut self, now: Timestamp) -> ReadResult<Option<Reply>> {
        if let Some(reply) = self.local_replies.pop_front() {
            return Ok(Some(reply));
        }
        while let Some(message) = self.read_buffer.peek().map_err(ReadError::Malformed)? {
            self.read_buffer.consume(&message);
            let is_visible = !self.internal.is_running()
                && self
                    .get_visibility()
                    .is_none_or(|visibility| visibility == Visibility::Visible);
            if let Some(reply) = self.read_message(message, now)?.filter(|_| is_visible) {
                return Ok(Some(reply));
            }
        }
        Ok(None)
    }

    fn read_message(&mut self, message: Message, now: Timestamp) -> ReadResult<Option<Reply>> {
        let body = self.read_buffer.slice(message.body.clone());
        let malformed = || unexpected_message(message.kind);
        match message.kind {
            b'N' => {
                let notice = Diagnostic::parse(body);
                self.record_notice();
                return Ok(Some(Reply::Notice(notice)));
            }
            b'A' => self
                .notifications
                .push_back(Notification::parse(body).ok_or_else(malformed)?),
            b'S' => {
                let mut body = Body(body);
                let mut read_text = || {
                    body.string()
                        .map(String::from_utf8_lossy)
                        .ok_or_else(malformed)
                };
                let (name, value) = (read_text()?, read_text()?);
                if matches!(&*name, "in_hot_standby" | "default_transaction_read_only") {
                    self.internal.schedule_role_check();
                }
                let (name, value) = (name.into_owned(), value.into_owned());
                if self.in_flight.is_some() && !self.internal.is_running() {
                    self.save_initial_parameters();
                    self.borrower.has_transaction_parameters = true;
                }
                self.parameters.set(&name, &value);
            }
            b'E' => self.read_error(Diagnostic::parse(body), now)?,
            b'Z' => {
                let status = match body {
                    // The borrower has no transaction, and the connection is reset or retired.
                    _ if self.has_guard_failed() => TransactionStatus::Idle,
                    b"I" => TransactionStatus::Idle,
                    b"T" => TransactionStatus::Open,
                    b"E" => TransactionStatus::Failed,
                    _ => return Err(malformed()),
                };
                let status_before = std::mem::replace(&mut self.status, status);
                self.is_unsynced = false;
                if !self.internal.is_running() {
                    return self.finish_query(status_before, now);
                }
                self.finish_internal_step(now);
            }
            // CloseComplete: closing cannot fail, so it is not counted.
            b'3' => {}
            _ if self.internal.is_running() => self.read_internal_message(&message, now)?,
            _ => return self.read_query_message(message),
        }
        Ok(None)
    }

    fn read_error(&mut self, error: Diagnostic, now: Timestamp) -> ReadResult<()> {
        if error.is_fatal() || !self.is_waiting() {
            let message = format!("{error}\n{CLOSED_MESSAGE}");
            let error = Error::Lost {
                message,
                server: Some(error),
            };
            return Err(ReadError::Request(self.handle_loss(error, true)));
        }
        if let Some(error) = self.read_internal_error(error, now) {
            self.record_query_error(error);
        }
        Ok(())
    }

    /// Records that the socket was closed, and returns the error for it.
    pub fn handle_eof(&mut self) -> Error {
        self.handle_loss(Error::lost(CLOSED_MESSAGE), false)
    }

    fn mark_broken(&mut self, error: Error) -> Error {
        (self.is_broken, self.internal.guard.has_failed) = (true, false);
        (self.in_flight, self.queued) = (None, None);
        self.hidden_requests.clear();
        error
    }

    fn check_alive(&self) -> Result<()> {
        match self.is_broken {
            true => Err(Error::lost("no connection to the server")),
            false => Ok(()),
        }
    }

    /// The bytes that have not been sent.
    pub fn output(&mut self) -> &[u8] {
        if self.write_buffer.unsent().is_empty() {
            self.continue_batch();
        }
        self.write_buffer.unsent()
    }

    pub fn mark_sent(&mut self, count: usize) {
        self.write_buffer.mark_sent(count);
    }

    /// The buffer for the server's next bytes.
    pub fn free_space(&mut self) -> &mut [u8] {
        self.read_buffer.free_space()
    }

    pub fn mark_received(&mut self, count: usize) {
        self.read_buffer.mark_received(count);
        if let Some(in_flight) = &mut self.in_flight {
            in_flight.bytes_received += count;
        }
    }

    pub fn rows(&self, range: Range<usize>, count: usize) -> Rows<'_> {
        Rows {
            messages: self.read_buffer.slice(range),
            count,
        }
    }

    pub fn bytes(&self, range: Range<usize>) -> &[u8] {
        self.read_buffer.slice(range)
    }

    /// Frees the memory of a huge message. Doing so at each release would slow a series of them.
    pub fn trim(&mut self) {
        self.read_buffer.trim();
        self.write_buffer.trim();
    }

    pub fn terminate(&mut self) {
        self.write_buffer.terminate();
    }

    /// Whether a response is pending.
    pub fn is_waiting(&self) -> bool {
        self.in_flight.is_some() || self.internal.is_running()
    }

    /// Whether the borrower's request cannot continue until the server responds.
    pub fn needs_response(&self) -> bool {
        self.is_busy() && self.is_waiting() && self.local_replies.is_empty()
    }

    /// Whether a request of the borrower's is unfinished.
    pub fn is_busy(&self) -> bool {
        self.in_flight.is_some()
            || self.queued.is_some()
            || !self.hidden_requests.is_empty()
            || !self.local_replies.is_empty()
    }

    /// Whether a pipeline has left its implicit transaction open.
    pub fn is_unsynced(&self) -> bool {
        self.is_unsynced
    }

    pub fn should_busy_poll(&self) -> bool {
        self.allows_busy_poll && self.round_trip < BUSY_POLL_THRESHOLD
    }

    pub fn is_lost(&self) -> bool {
        self.is_broken
    }

    pub fn mark_cancelled(&mut self) {
        self.was_cancelled = true;
    }

    pub fn was_cancelled(&self) -> bool {
        self.was_cancelled
    }

    pub(crate) fn has_run_sql(&self) -> bool {
        self.residue.has_run_sql
    }

    /// Whether a borrower called a function whose effects only the catalog could show.
    pub(crate) fn has_unknown_call(&self) -> bool {
        self.residue.has_unknown_call
    }

    fn is_presumed_alive(&self, now: Timestamp) -> bool {
        now - self.last_alive < ALIVE_BYPASS_WINDOW
    }

    /// The status as the borrower sees it, which includes a BEGIN that the server has not run yet.
    pub fn status(&self) -> TransactionStatus {
        let is_opening = self.deferred_begin.is_some()
            || self
                .in_flight
                .as_ref()
                .is_some_and(InFlightQuery::opens_transaction)
            || self.find_replayed_begin().is_some();
        if is_opening {
            TransactionStatus::Open
        } else {
            self.status
        }
    }

    /// As the borrower sees them, which includes the effects of commands that are still pending.
    pub(crate) fn parameters(&self) -> &ParameterStatuses {
        self.internal
            .guard
            .parameters
            .as_ref()
            .unwrap_or(&self.parameters)
    }

    pub fn parameter(&self, name: &str) -> Option<&str> {
        self.parameters().get(name)
    }

    pub fn server_version(&self) -> u32 {
        self.parameters.get_server_version()
    }

    pub(crate) fn count_round_trip(&mut self) {
        self.counters.round_trips += 1;
    }

    pub fn take_notification(&mut self) -> Option<Notification> {
        self.notifications.pop_front()
    }

    pub fn take_counters(&mut self) -> SessionCounters {
        std::mem::take(&mut self.counters)
    }
}
