//! One request in progress: the messages that carry it, and the reading of its responses.
//!
//! A request is sent whole, in one round trip:
//!
//! ```text
//! [guard]  [BEGIN]  [savepoints]  [SAVEPOINT]  [Parse]  Bind  [validator]  [RELEASE]  Describe  Execute  [write check]  Sync
//! ```
//!
//! Nothing has run before Execute, so a request that fails earlier can be retried.

mod cached_pipeline;
mod finish;
mod receive;
mod retype;
mod send;

use std::time::Duration;

pub(super) use self::cached_pipeline::CachedPipeline;
use super::{Purpose, Session, TransactionStatus};
use crate::io::clock::Timestamp;
use crate::postgres::analysis::{Flags, StatementKind};
use crate::postgres::diagnostic::Diagnostic;
use crate::postgres::error::{Error, Result};
use crate::postgres::protocol::{Columns, CopyFormat, ResultFormats, WriteBuffer};
use crate::postgres::request::{Query, Request};
use crate::postgres::statement_cache::{DescriptionKey, ExecMode, Key, SLOW_THRESHOLD};

const YIELD_INTERVAL_BYTES: usize = 4 << 20;

/// Who receives a request's results and errors.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Visibility {
    Visible,
    /// The borrower has moved on, so both are dropped.
    Discarded,
    /// It is rpool's own request. An error fails the borrower's queued request.
    Hidden(Purpose),
}

/// What a failed attempt must roll back before the next.
#[derive(Default)]
enum RetryScope {
    #[default]
    None,
    /// The attempt carried this deferred BEGIN, so the transaction contains nothing else.
    Begin(Vec<u8>),
    Savepoint,
}

/// One round trip.
#[derive(Default)]
struct Attempt {
    scope: RetryScope,
    /// The borrower's deferred SAVEPOINT and RELEASE commands that it carries.
    savepoints: Vec<Vec<u8>>,
    /// rpool's own commands whose responses precede the statement's Bind, and those that follow it.
    commands_before: u8,
    commands_after: u8,
    awaits_bind: bool,
    has_validator: bool,
    /// The commands of the write check, which follow the statement.
    trailing_commands: u8,
    has_parsed: bool,
    /// The next execution of a batch or a pipeline, and the current types of the unnamed statement.
    next_execution_index: usize,
    parsed_types: Option<Vec<u32>>,
    is_synced: bool,
    /// It is all written, and ends with a Flush instead of a Sync.
    is_flushed: bool,
    /// That of the result being read.
    column_count: Option<usize>,
    /// The columns that the server was not asked to describe.
    known_columns: Option<Columns>,
    /// Where to keep those that it describes.
    description_key: Option<DescriptionKey>,
    is_copying_in: bool,
    copy_format: CopyFormat,
    /// A statement whose parsing causes a notice must be parsed each time.
    has_parse_notice: bool,
    formats: ResultFormats,
    error: Option<Diagnostic>,
}

pub(super) struct InFlightQuery {
    query: Query,
    /// `None` for the simple protocol.
    mode: Option<ExecMode>,
    flags: Flags,
    visibility: Visibility,
    cached_pipeline: CachedPipeline,
    attempt: Attempt,
    completed_count: usize,
    /// The sorted indexes of the untyped parameters that are sent as text.
    text_parameters: Vec<usize>,
    /// The cache entry to exclude if the retry succeeds, as then only its validator was invalid.
    unvalidatable: Option<(Key, u32)>,
    /// The error to report, while rpool aborts the transaction as that error would have.
    pending_error: Option<Diagnostic>,
    is_abandoned: bool,
    /// It may run again if the connection is lost before the commands ahead of it are answered.
    pub is_repeatable: bool,
    /// Its key in the known settings, until it causes a notice.
    pub setting_key: Option<Vec<u8>>,
    started: Timestamp,
    /// For a timed statement, the last time at which its response was still incomplete.
    last_empty_read: Timestamp,
    pub bytes_received: usize,
    bytes_at_yield: usize,
}

impl InFlightQuery {
    /// Whether it carries a BEGIN, which the server's last status does not reflect.
    pub fn opens_transaction(&self) -> bool {
        self.query.sql.kind() == StatementKind::Begin
            || matches!(self.attempt.scope, RetryScope::Begin(_))
            || self.pending_error.is_some()
    }

    fn may_retype(&self) -> bool {
        self.query.untyped_as_text && self.query.params.has_untyped()
    }

    fn is_timed(&self) -> bool {
        matches!(self.mode, Some(ExecMode::Cached { is_timed: true, .. }))
    }

    fn sync(&mut self, write_buffer: &mut WriteBuffer) {
        if !std::mem::replace(&mut self.attempt.is_synced, true) {
            write_buffer.sync();
        }
    }

    fn end_copy(&mut self, write_buffer: &mut WriteBuffer, failure: Option<&str>) {
        if std::mem::take(&mut self.attempt.is_copying_in) {
            write_buffer.copy_end(failure);
        }
    }
}

impl Session {
    pub(super) fn discard_in_flight(&mut self) {
        if let Some(in_flight) = self
            .in_flight
            .as_mut()
            .filter(|query| !matches!(query.visibility, Visibility::Hidden(_)))
        {
            in_flight.visibility = Visibility::Discarded;
            in_flight.end_copy(&mut self.write_buffer, Some("COPY was left unfinished"));
        }
    }

    /// Drops the borrower's request. Returns true if the server may be running it.
    pub fn abandon(&mut self) -> bool {
        // A statement that is interrupted before it starts aborts its transaction too.
        if let Some(Request::Query(_) | Request::Script(_)) = self.queued.take()
            && self.status() != TransactionStatus::Idle
        {
            self.queue_transaction_failure();
        }
        self.discard_in_flight();
        self.local_replies.clear();
        let Some(in_flight) = self
            .in_flight
            .as_mut()
            .filter(|query| query.visibility == Visibility::Discarded)
        else {
            return false;
        };
        in_flight.is_abandoned = true;
        // A partly sent batch must fail, or its Sync would commit it.
        if !in_flight.attempt.is_synced {
            self.write_buffer.fail_transaction();
            in_flight.sync(&mut self.write_buffer);
        }
        true
    }

    pub(super) fn get_visibility(&self) -> Option<Visibility> {
        self.in_flight.as_ref().map(|query| query.visibility)
    }

    /// Whether the server is still responding to an abandoned request.
    pub fn is_abandoned(&self) -> bool {
        self.in_flight
            .as_ref()
            .is_some_and(|query| query.is_abandoned)
    }

    /// True once for each `YIELD_INTERVAL_BYTES` of a response. If the server sends faster than the
    /// caller reads, no read blocks, and the caller must still handle signals and run other tasks.
    pub fn take_yield_request(&mut self) -> bool {
        self.in_flight.as_mut().is_some_and(|query| {
            let is_due = query.bytes_received - query.bytes_at_yield >= YIELD_INTERVAL_BYTES;
            if is_due {
                query.bytes_at_yield = query.bytes_received;
            }
            is_due
        })
    }

    pub fn is_awaiting_first_byte(&self) -> bool {
        self.in_flight
            .as_ref()
            .is_some_and(|query| query.bytes_received == 0)
    }

    pub fn get_copy_format(&self) -> Option<CopyFormat> {
        Some(self.in_flight.as_ref()?.attempt.copy_format)
    }

    pub fn is_copying_in(&self) -> bool {
        self.in_flight
            .as_ref()
            .is_some_and(|query| query.attempt.is_copying_in)
    }

    /// A timed statement wakes its client once at the threshold. If the response is incomplete
    /// then, the server is slow, and not merely the client.
    pub fn get_timing_timeout(&self) -> Option<Duration> {
        let in_flight = self.in_flight.as_ref().filter(|query| query.is_timed())?;
        let threshold = in_flight.started + self.round_trip + SLOW_THRESHOLD;
        (in_flight.last_empty_read < threshold).then(|| threshold - Timestamp::now())
    }

    /// The clock is read only for a timed statement.
    pub fn record_empty_read(&mut self, get_time: impl FnOnce() -> Timestamp) {
        if let Some(in_flight) = self.in_flight.as_mut().filter(|query| query.is_timed()) {
            in_flight.last_empty_read = get_time();
        }
    }

    pub fn copy_data(&mut self, data: &[u8]) -> Result<()> {
        if self.check_copy()? {
            self.write_buffer.copy_data(data);
        }
        Ok(())
    }

    pub fn copy_end(&mut self, failure: Option<&str>) -> Result<()> {
        self.check_copy()?;
        if let Some(in_flight) = &mut self.in_flight {
            in_flight.end_copy(&mut self.write_buffer, failure);
        }
        Ok(())
    }

    /// Returns false if the COPY has failed, and the borrower has yet to receive the error.
    fn check_copy(&self) -> Result<bool> {
        self.check_alive()?;
        match &self.in_flight {
            Some(in_flight) if in_flight.attempt.is_copying_in => Ok(true),
            Some(in_flight) if in_flight.attempt.error.is_some() => Ok(false),
            _ => Err(Error::Usage("no COPY in progress".into())),
        }
    }
}
