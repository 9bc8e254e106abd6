//! Ending a request at ReadyForQuery, or retrying it if nothing has run.

use std::time::Duration;

use super::{Attempt, InFlightQuery, RetryScope, Visibility};
use crate::io::clock::Timestamp;
use crate::postgres::analysis::{Flags, StatementKind};
use crate::postgres::diagnostic::Diagnostic;
use crate::postgres::error::Error;
use crate::postgres::session::borrower::PlanSettings;
use crate::postgres::session::{
    Purpose, ReadError, ReadResult, Reply, Session, TransactionStatus, unexpected_message,
};
use crate::postgres::statement_cache::{ExecMode, SLOW_THRESHOLD};

const READ_ONLY_TRANSACTION: &str = "25006";
const NOT_YET_DEFINED: &str = "55000";
const LOST_SEQUENCE_NOTE: &str = " (the session moved to another backend after its INSERT, \
    as pool_mode=transaction allows; from now on an INSERT pins its connection)";
const UNDO_SAVEPOINT: [&[u8]; 2] = [b"ROLLBACK TO rpool", b"RELEASE rpool"];

impl Attempt {
    /// Whether it failed after rpool's opening commands, and before the statement's Execute.
    fn has_failed_before_execute(&self) -> bool {
        self.commands_before == 0 && (self.awaits_bind || self.commands_after > 0)
    }
}

impl Session {
    /// `status_before` is the transaction status when the attempt started.
    pub(in crate::postgres::session) fn finish_query(
        &mut self,
        status_before: TransactionStatus,
        now: Timestamp,
    ) -> ReadResult<Option<Reply>> {
        let mut in_flight = self
            .in_flight
            .take()
            .ok_or_else(|| unexpected_message(b'Z'))?;
        self.last_alive = now;
        if self.has_guard_failed() {
            self.requeue_request(in_flight);
            return Ok(None);
        }
        let mut attempt = std::mem::take(&mut in_flight.attempt);
        let (kind, is_idle) = (
            in_flight.query.sql.kind(),
            self.status == TransactionStatus::Idle,
        );
        if let Some(error) = in_flight.pending_error.take() {
            if self.status != TransactionStatus::Failed {
                return Err(ReadError::Malformed(format!(
                    "no failed transaction after the error: {error}"
                )));
            }
            return self.report_result(&in_flight, Some(error), status_before);
        }
        self.update_cache(&in_flight, &attempt, now);
        let has_stale_pipeline = self.update_pipeline_cache(&mut in_flight, &attempt);
        let has_begin = matches!(attempt.scope, RetryScope::Begin(_))
            || in_flight.visibility == Visibility::Hidden(Purpose::Begin);
        if let Some(error) = attempt.error.take() {
            let has_begin_failed =
                has_begin && is_idle && (attempt.commands_before > 0 || in_flight.mode.is_none());
            if has_begin_failed {
                // The borrower has an open transaction, so its next statement must not autocommit.
                self.abort_transaction(in_flight, &[b"BEGIN"], error);
            } else if attempt.commands_before > 0 && !attempt.savepoints.is_empty() {
                // ROLLBACK TO could reach an older savepoint of the same name, and undo released work.
                self.borrower.settings.roll_back();
                self.abort_transaction(in_flight, &[b"ROLLBACK", b"BEGIN"], error);
            } else if attempt.has_failed_before_execute()
                && self.prepare_retry(
                    &mut in_flight,
                    &attempt,
                    &error,
                    status_before,
                    has_stale_pipeline,
                )
            {
                self.retry(in_flight, attempt);
            } else if attempt.has_failed_before_execute()
                && matches!(attempt.scope, RetryScope::Savepoint)
            {
                // The error aborted only rpool's savepoint, which would keep the transaction's locks.
                self.abort_transaction(in_flight, &UNDO_SAVEPOINT, error);
            } else {
                return self.report_result(&in_flight, Some(error), status_before);
            }
            return Ok(None);
        }
        let expects_transaction = has_begin
            || (kind == StatementKind::Begin && in_flight.query.sql.summary().statement_count == 1);
        if expects_transaction
            && is_idle
            && in_flight.query.pipeline.is_none()
            && !matches!(kind, StatementKind::Commit | StatementKind::Rollback)
        {
            return Err(ReadError::Malformed("an idle status after BEGIN".into()));
        }
        if in_flight.flags.contains(Flags::ADVANCES_SEQUENCE) {
            // The time of a sequence pin counts from the end of the statement.
            self.record_pins(
                Flags::ADVANCES_SEQUENCE,
                in_flight.query.sql.summary().has_returning,
                now,
            );
        }
        if let Some((known, key)) = self
            .known_settings
            .as_ref()
            .zip(in_flight.setting_key.take())
        {
            known.insert(key, self.parameters.clone());
        }
        let reply = self.report_result(&in_flight, None, status_before)?;
        Ok(reply.filter(|_| !(self.start_trailing_type_check(now) || self.start_pin_check(now))))
    }

    /// Keeps a request that a guard has skipped, or that is repeatable, for another connection.
    pub(in crate::postgres::session) fn requeue_request(&mut self, in_flight: InFlightQuery) {
        if let RetryScope::Begin(begin) = in_flight.attempt.scope {
            self.deferred_begin = Some(begin);
        }
        match in_flight.visibility {
            Visibility::Discarded if self.deferred_begin.is_some() => {
                self.queue_transaction_failure()
            }
            Visibility::Discarded => {}
            visibility => self.requeue(in_flight.query, false, visibility),
        }
    }

    /// Ends a pipeline at its last result, as no ReadyForQuery follows.
    pub(super) fn finish_flushed_pipeline(&mut self, mut in_flight: InFlightQuery) {
        let attempt = std::mem::take(&mut in_flight.attempt);
        self.update_pipeline_cache(&mut in_flight, &attempt);
        (self.is_unsynced, self.status) = (true, TransactionStatus::Idle);
        if let Ok(Some(reply)) = self.report_result(&in_flight, None, self.status) {
            self.local_replies.push_back(reply);
        }
    }

    fn report_result(
        &mut self,
        in_flight: &InFlightQuery,
        error: Option<Diagnostic>,
        status_before: TransactionStatus,
    ) -> ReadResult<Option<Reply>> {
        self.record_request_end(&in_flight.query, in_flight.flags, error.is_some());
        if error
            .as_ref()
            .is_some_and(|error| error.sqlstate() == READ_ONLY_TRANSACTION)
        {
            self.internal.schedule_role_check();
        }
        let is_failed_commit = in_flight.query.sql.kind() == StatementKind::Commit
            && status_before == TransactionStatus::Failed;
        if in_flight.visibility == Visibility::Visible {
            self.borrower.is_retrying = false;
        }
        let has_lost_sequence =
            self.borrower.has_lost_sequences && in_flight.flags.contains(Flags::READS_SEQUENCE);
        let error = match (in_flight.visibility, error) {
            (Visibility::Visible, Some(error))
                if has_lost_sequence && error.sqlstate() == NOT_YET_DEFINED =>
            {
                Error::Server(error.append_to_message(LOST_SEQUENCE_NOTE))
            }
            (Visibility::Visible, Some(error)) => Error::Server(error),
            (Visibility::Visible, None) if is_failed_commit => Error::RolledBack,
            (Visibility::Visible, None) => return Ok(Some(Reply::Done)),
            (Visibility::Hidden(Purpose::Replay), Some(error)) => self.mark_broken(Error::Lost {
                message: format!("could not restore the session's settings: {error}"),
                server: Some(error),
            }),
            (
                Visibility::Hidden(
                    Purpose::Begin
                    | Purpose::DiscardPlans
                    | Purpose::CheckWrites
                    | Purpose::Sync
                    | Purpose::ReadColumnTypes
                    | Purpose::CheckColumnTypes,
                ),
                Some(error),
            ) => {
                self.queued = None;
                Error::Server(error)
            }
            (Visibility::Hidden(Purpose::DiscardPlans), None) => {
                self.residue.plan_settings = PlanSettings::NoPlans;
                self.cache.sentinel.invalidate();
                return Ok(None);
            }
            (Visibility::Hidden(Purpose::CheckColumnTypes), None) => {
                self.borrower.column_types.is_unverified = false;
                return Ok(None);
            }
            (Visibility::Discarded | Visibility::Hidden(_), _) => return Ok(None),
        };
        Err(ReadError::Request(error))
    }

    fn update_cache(&mut self, in_flight: &InFlightQuery, attempt: &Attempt, now: Timestamp) {
        let elapsed = now - in_flight.started;
        self.round_trip = self.round_trip.min(elapsed);
        match (in_flight.mode, in_flight.unvalidatable) {
            (Some(ExecMode::Prepare { key, id }), _)
                if attempt.error.is_none() && !attempt.has_parse_notice =>
            {
                let sql_length = in_flight.query.sql.as_bytes().len();
                self.cache.insert_statement(
                    key,
                    id,
                    sql_length,
                    attempt.formats,
                    attempt.has_validator,
                );
            }
            (Some(ExecMode::Prepare { id, .. }), _) => self.cache.queue_close(id),
            (Some(ExecMode::Cached { key, .. }), _) => {
                // A large parameter or result is slow to send with any plan: allow for 20 MB/s.
                let byte_count = in_flight.query.params.encoded.len() + in_flight.bytes_received;
                let transfer_time = Duration::from_nanos(byte_count as u64 * 50);
                let excess = elapsed.saturating_sub(self.round_trip + transfer_time);
                let is_server_time = in_flight.last_empty_read - in_flight.started
                    >= self.round_trip + SLOW_THRESHOLD;
                self.cache
                    .record_duration(key, &in_flight.query.params, excess, is_server_time);
            }
            (_, Some((key, id))) if attempt.error.is_none() => {
                self.cache.exclude_statement(key, id)
            }
            _ => {}
        }
    }

    /// Runs `commands`, then aborts the transaction, and then reports `error`.
    fn abort_transaction(
        &mut self,
        mut in_flight: InFlightQuery,
        commands: &[&[u8]],
        error: Diagnostic,
    ) {
        commands
            .iter()
            .for_each(|command| self.write_buffer.run_unnamed(command));
        self.write_buffer.fail_transaction();
        in_flight.sync(&mut self.write_buffer);
        self.count_round_trip();
        in_flight.attempt.commands_before = commands.len() as u8;
        in_flight.pending_error = Some(error);
        self.in_flight = Some(in_flight);
    }

    /// If `error` may be caused by rpool and not by the statement, changes the request to avoid it.
    fn prepare_retry(
        &mut self,
        in_flight: &mut InFlightQuery,
        attempt: &Attempt,
        error: &Diagnostic,
        status_before: TransactionStatus,
        has_stale_pipeline: bool,
    ) -> bool {
        // A cancel, a deadlock or a lock timeout says nothing about the statement.
        let sqlstate = error.sqlstate();
        if sqlstate.starts_with("57") || sqlstate.starts_with("40") || sqlstate == "55P03" {
            return false;
        }
        let can_retry = !in_flight.is_abandoned
            && (status_before == TransactionStatus::Idle
                || !matches!(attempt.scope, RetryScope::None));
        match in_flight.mode {
            _ if has_stale_pipeline => self.counters.cache_retries += u64::from(can_retry),
            Some(ExecMode::Cached { key, .. }) => {
                self.cache.evict(key);
                if !attempt.awaits_bind {
                    self.cache.sentinel.invalidate();
                }
                self.counters.cache_retries += u64::from(can_retry);
            }
            Some(ExecMode::Prepare { key, id }) if attempt.has_validator && !attempt.has_parsed => {
                in_flight.unvalidatable = Some((key, id))
            }
            Some(ExecMode::Prepare { .. }) if attempt.has_validator && !attempt.awaits_bind => {}
            Some(ExecMode::Prepare { key, .. }) => {
                // Its id is queued to be closed before the retry.
                in_flight.mode = Some(ExecMode::Prepare {
                    key,
                    id: self.cache.allocate_id(),
                });
                return can_retry && in_flight.retype_parameters(error);
            }
            _ => return can_retry && in_flight.retype_parameters(error),
        }
        in_flight.mode = Some(ExecMode::Unnamed);
        can_retry
    }

    fn retry(&mut self, mut in_flight: InFlightQuery, attempt: Attempt) {
        let recovery: &[&[u8]] = match attempt.scope {
            RetryScope::None => &[],
            RetryScope::Begin(begin) => {
                (self.status, self.deferred_begin) = (TransactionStatus::Idle, Some(begin));
                self.deferred_savepoints = attempt.savepoints;
                &[b"ROLLBACK"]
            }
            RetryScope::Savepoint => {
                self.status = TransactionStatus::Open;
                &UNDO_SAVEPOINT
            }
        };
        self.cache.end_lock_epoch();
        let mode = in_flight.mode.unwrap_or(ExecMode::Unnamed);
        self.write_attempt(&mut in_flight, mode, recovery);
        self.in_flight = Some(in_flight);
    }
}
