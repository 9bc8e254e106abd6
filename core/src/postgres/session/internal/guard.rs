//! Commands whose responses nobody waits for, and the guard that makes that safe.
//!
//! Each such command ends with the Parse of an empty named statement, and whatever follows it starts
//! with a Describe of that name. After a failure the name does not exist, so the server skips every
//! later command, and the borrower's request runs on another connection instead.
//!
//! The Sync that ends a command costs the server a write, and the client a wake-up. So a command that
//! waits for the next write runs between BEGIN and COMMIT, and loses its Parse and its Sync if more
//! follows before it is sent. After a failure the server then skips up to the next Sync by itself.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::catalog::FingerprintStatement;
use super::{InternalCommands, Mode, Step, ValidationError, sql};
use crate::io::clock::Timestamp;
use crate::postgres::diagnostic::Diagnostic;
use crate::postgres::error::Error;
use crate::postgres::protocol::WriteBuffer;
use crate::postgres::session::Session;
use crate::postgres::session::parameters::ParameterStatuses;

/// How long the server may take to respond to a liveness check or a reset.
pub(crate) const VALIDATION_TIMEOUT: Duration = Duration::from_secs(3);
/// Bounds the unsent commands and the unread responses.
const MAX_GUARDED_STEPS: usize = 16;
const GUARD_ID: u32 = 15;
const DIVISION_BY_ZERO: &str = "22012";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum GuardedCommand {
    Reset,
    /// Shows that the server responds and, with a time, that the catalog was unchanged then.
    Check(Option<Timestamp>),
    Setting,
    TransactionEnd,
}

/// The response that ends a guarded command.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Terminator {
    Sync,
    /// A Sync that follows a COMMIT.
    RemovableSync,
    Commit,
}

#[derive(Default, Serialize, Deserialize)]
pub(in crate::postgres::session) struct Guard {
    /// The borrower's later requests were skipped, and must run on another connection.
    pub has_failed: bool,
    /// The next request waits for the pending commands.
    pub must_wait: bool,
    /// A command is pending that should reach the server without waiting for the next request.
    pub needs_flush: bool,
    /// When the connection is given up if the pending commands are still unanswered.
    pub deadline: Option<Timestamp>,
    pub has_timed_out: bool,
    /// What the server will have reported after the pending commands.
    pub parameters: Option<ParameterStatuses>,
}

fn write_guard(buffer: &mut WriteBuffer, name: &[u8]) {
    buffer.parse(name, b"", &[]);
    buffer.sync();
}

impl InternalCommands {
    /// Whether a request may follow the pending commands, if there are any.
    pub fn are_all_guarded(&self) -> bool {
        self.steps
            .iter()
            .all(|step| matches!(step, Step::Guarded(..)))
    }

    /// Whether the oldest pending command shares its Sync with what follows it.
    pub(super) fn is_sync_shared(&self) -> bool {
        matches!(
            self.steps.front(),
            Some(Step::Guarded(_, Terminator::Commit))
        )
    }

    pub(super) fn record_guarded_error(&mut self, command: GuardedCommand, error: Diagnostic) {
        let is_first = !std::mem::replace(&mut self.guard.has_failed, true);
        self.errors.push_back(match (command, is_first) {
            // The connection stays reusable, as a reset follows.
            (GuardedCommand::Check(_), _) | (GuardedCommand::Setting, false) => return,
            (GuardedCommand::Reset, true) if error.sqlstate() == DIVISION_BY_ZERO => {
                ValidationError::TempSchema
            }
            (GuardedCommand::Reset, true) => ValidationError::Refused(Step::Cleanup, error),
            _ => ValidationError::DeferredCommand,
        });
    }
}

impl Session {
    /// Whether rpool may send another command without waiting for its response.
    pub(crate) fn can_guard(&self) -> bool {
        self.login.is_reusable
            && self.login.mode == Mode::Direct
            && !(self.borrower.is_retrying || self.internal.guard.has_failed)
            && self.internal.steps.len() < MAX_GUARDED_STEPS
            && self.internal.are_all_guarded()
    }

    /// Whether the checks of a borrow can share the round trip of its first statement.
    pub(crate) fn can_defer_checks(&self) -> bool {
        self.can_guard()
            && self.catalog().is_some()
            && self.catalog_link.latest.is_some()
            && self.internal.guard.deadline.is_none()
            && !(self.login.checks_server_role || self.login.depends_on_data)
    }

    pub(crate) fn has_guard_failed(&self) -> bool {
        self.internal.guard.has_failed
    }

    pub(crate) fn has_check_timed_out(&self) -> bool {
        self.internal.guard.has_timed_out
    }

    /// Whether the only pending responses are those that nobody waits for.
    pub(crate) fn is_only_guarded(&self) -> bool {
        self.internal.is_running() && self.internal.are_all_guarded() && !self.is_busy()
    }

    pub(crate) fn take_flush_request(&mut self) -> bool {
        std::mem::take(&mut self.internal.guard.needs_flush)
    }

    /// Makes the server skip the request that follows if a pending command fails.
    pub(in crate::postgres::session) fn guard_request(&mut self) {
        let Guard {
            deadline,
            parameters,
            ..
        } = &self.internal.guard;
        // The server reports settings only at a Sync, and only those that differ from its last report.
        let are_parameters_current = parameters.as_ref().is_none_or(|expected| {
            let mut earlier = self.internal.steps.iter().rev().skip(1);
            expected.as_bytes() == self.parameters.as_bytes()
                && earlier.all(|step| matches!(step, Step::Guarded(_, Terminator::Commit)))
        });
        // A deadline applies to the commands' own response.
        self.write_guard_test(deadline.is_none() && are_parameters_current);
    }

    fn write_guard_test(&mut self, can_share_sync: bool) {
        let Some(last) = self.internal.steps.back_mut() else {
            return;
        };
        let name = self.cache.name(GUARD_ID);
        if can_share_sync
            && let Step::Guarded(_, terminator @ Terminator::RemovableSync) = last
            && self
                .write_buffer
                .retract(|buffer| write_guard(buffer, &name))
        {
            *terminator = Terminator::Commit;
        } else {
            self.write_buffer.describe_statement(&name);
        }
    }

    /// `RemovableSync` is for a command that waits for the next write, and can run in a transaction block.
    pub(in crate::postgres::session) fn write_guarded(
        &mut self,
        command: GuardedCommand,
        terminator: Terminator,
        write: impl FnOnce(&mut Self),
    ) {
        let name = self.cache.name(GUARD_ID);
        self.write_guard_test(true);
        self.write_buffer.close_statement(&name);
        if terminator == Terminator::RemovableSync {
            self.write_command(b"BEGIN");
            write(self);
            self.write_command(b"COMMIT");
        } else {
            write(self);
        }
        write_guard(&mut self.write_buffer, &name);
        self.internal
            .steps
            .push_back(Step::Guarded(command, terminator));
    }

    /// Precedes the next request with the checks that the borrow skipped, if any are due.
    pub(in crate::postgres::session) fn write_check_if_due(&mut self, now: Timestamp) {
        let link = &self.catalog_link;
        let expected = link.snapshot.as_ref().zip(link.latest);
        let is_due = (expected.is_some() && !link.is_fresh(now)) || !self.is_presumed_alive(now);
        if !is_due || !self.may_reconnect(now) || self.is_checking() {
            return;
        }
        let query = expected.map(|(snapshot, latest)| {
            let watched = &snapshot.catalog.watched_relations;
            let query = sql::build_fingerprint_query(
                self.login.role_oid,
                watched,
                true,
                self.server_version(),
            );
            sql::build_fingerprint_assertion(&query, &snapshot.fingerprint, &latest)
        });
        self.write_guarded(
            GuardedCommand::Check(query.is_some().then_some(now)),
            Terminator::Sync,
            |session| {
                if let Some(query) = &query {
                    session.write_fingerprint_statement(FingerprintStatement::Assertion, query);
                }
            },
        );
        self.set_guard_deadline(now);
    }

    /// For a request that can continue on another connection.
    pub(in crate::postgres::session) fn set_guard_deadline(&mut self, now: Timestamp) {
        self.internal.guard.deadline = Some(now + VALIDATION_TIMEOUT);
    }

    pub(in crate::postgres::session) fn is_checking(&self) -> bool {
        self.internal
            .steps
            .iter()
            .any(|step| matches!(step, Step::Guarded(GuardedCommand::Check(_), _)))
    }

    /// Whether a request that follows the pending commands runs only if the catalog is unchanged.
    pub(in crate::postgres::session) fn is_catalog_guarded(&self) -> bool {
        self.internal
            .steps
            .iter()
            .any(|step| matches!(step, Step::Guarded(GuardedCommand::Check(Some(_)), _)))
    }

    pub(super) fn finish_guarded_step(&mut self, command: GuardedCommand, now: Timestamp) {
        let guard = &mut self.internal.guard;
        match command {
            // These were sent before UNLISTEN took effect.
            GuardedCommand::Reset => self.notifications.clear(),
            GuardedCommand::Check(checked_at) => {
                self.last_alive = now;
                if let Some(time) = checked_at.filter(|_| !guard.has_failed) {
                    self.catalog_link.checked_at = self.catalog_link.checked_at.max(time);
                }
            }
            GuardedCommand::Setting if guard.has_failed => {
                self.known_settings.iter().for_each(|known| known.clear())
            }
            GuardedCommand::Setting | GuardedCommand::TransactionEnd => {}
        }
    }

    /// The time left for the pending commands.
    pub(crate) fn get_check_timeout(&self) -> Option<Duration> {
        self.internal
            .guard
            .deadline
            .map(|deadline| deadline - Timestamp::now())
    }

    pub(crate) fn handle_check_timeout(&mut self) -> Error {
        self.internal.guard.has_timed_out = true;
        self.handle_eof()
    }

    /// Records that the connection is lost. If the borrower has lost nothing with it, its request is
    /// kept for another connection. After `has_error`, the server has read no further.
    pub(in crate::postgres::session) fn handle_loss(
        &mut self,
        error: Error,
        has_error: bool,
    ) -> Error {
        let guard = &self.internal.guard;
        // Whoever knows the backend's pid can expect an error after terminating it.
        let is_noticed = self.borrower.is_observed && !self.is_checking();
        let is_guarded = matches!(self.internal.steps.front(), Some(Step::Guarded(..)));
        let can_continue = guard.has_failed
            || (!is_noticed
                && match &self.in_flight {
                    Some(in_flight) => is_guarded && (has_error || in_flight.is_repeatable),
                    None => is_guarded || self.may_reconnect(Timestamp::now()),
                });
        if !can_continue {
            return self.mark_broken(error);
        }
        (self.is_broken, self.internal.guard.has_failed) = (true, true);
        if let Some(in_flight) = self.in_flight.take() {
            self.requeue_request(in_flight);
        }
        error
    }
}
