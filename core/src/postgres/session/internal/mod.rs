//! rpool's own exchanges with the server: at login, in the reset, and for the catalog.
//!
//! Each is sent without waiting. Whoever holds the session next reads the responses, and calls
//! [`Session::take_validation_error`] before a borrower uses it, unless a [`guard`] follows them.

mod capture;
mod catalog;
mod guard;
mod login;
mod reset;
mod sql;

use std::collections::VecDeque;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

pub(crate) use self::capture::{CapturePlan, SettingValues};
use self::catalog::CatalogLoad;
use self::guard::Guard;
pub(crate) use self::guard::{GuardedCommand, Terminator, VALIDATION_TIMEOUT};
pub(crate) use self::login::{LoginState, Mode};
pub(crate) use self::reset::Retirement;
use super::{ReadResult, Session, TransactionStatus, unexpected_message};
use crate::io::clock::Timestamp;
use crate::postgres::diagnostic::Diagnostic;
use crate::postgres::protocol::{Body, Fields, Message};
use crate::postgres::statement_cache::sentinel;

/// One exchange, which a ReadyForQuery ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Step {
    Identity,
    LoginState,
    LoginSettings,
    ConnectionCount,
    Guarded(GuardedCommand, Terminator),
    Reset {
        preamble_count: u8,
        completed_count: u8,
        discards_temp: bool,
    },
    /// A part of the reset whose results do not matter.
    Cleanup,
    InitSql,
    ServerRole,
    /// The fingerprint query, which the catalog query can follow.
    Fingerprint,
    Catalog,
    /// If it fails, validators are executed as before.
    Sentinel,
    /// It leaves the transaction status as it is, and cannot fail.
    Ping,
}

impl Step {
    /// The name in warnings and errors.
    pub fn name(self) -> &'static str {
        match self {
            Self::Identity => "identity query",
            Self::LoginState | Self::LoginSettings => "login state query",
            Self::ConnectionCount => "connection count query",
            Self::Guarded(..) | Self::Reset { .. } | Self::Cleanup => "reset",
            Self::InitSql => "init_sql",
            Self::ServerRole => "server role query",
            Self::Fingerprint => "catalog fingerprint query",
            Self::Catalog => "catalog query",
            Self::Sentinel => "sentinel",
            Self::Ping => "ping",
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub enum ValidationError {
    Refused(Step, Diagnostic),
    /// It left a transaction open, or had an unexpected result.
    NotClean(Step),
    /// A statement created a temporary object, which the analysis did not predict.
    TempSchema,
    RoleChanged,
    /// A command failed after the borrower was told that it had succeeded.
    DeferredCommand,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct InternalCommands {
    steps: VecDeque<Step>,
    errors: VecDeque<ValidationError>,
    pub guard: Guard,
    is_reset_prepared: bool,
    is_guarded_reset_prepared: bool,
    /// The hash of the text that is prepared for each `FingerprintStatement`.
    prepared_fingerprints: [Option<u64>; 2],
    /// The server has answered a reset with the expected command tags.
    is_reset_verified: bool,
    /// When the next reset trims the buffers and checks the server's role.
    next_periodic_check: Timestamp,
    /// Whether the server was in recovery, and read-only, at login.
    server_role: Option<(bool, bool)>,
    catalog_load: CatalogLoad,
}

impl InternalCommands {
    pub fn is_running(&self) -> bool {
        !self.steps.is_empty()
    }

    fn record_error(&mut self, error: Diagnostic) {
        // The server may have skipped their Parse.
        self.prepared_fingerprints = Default::default();
        match self.steps.front() {
            Some(Step::Sentinel) => {}
            Some(&Step::Guarded(command, _)) => self.record_guarded_error(command, error),
            Some(&step) => self.errors.push_back(ValidationError::Refused(step, error)),
            None => {}
        }
    }

    fn require(&mut self, condition: bool, error: ValidationError) {
        // Later errors are usually caused by the first.
        if !condition && self.errors.is_empty() {
            self.errors.push_back(error);
        }
    }

    /// Makes the next reset or borrow check the server's role.
    pub fn schedule_role_check(&mut self) {
        self.next_periodic_check = Timestamp::default();
    }
}

/// A NULL or a missing field is empty.
pub(super) fn split_row<const N: usize>(body: &[u8]) -> [&[u8]; N] {
    let mut fields = Fields(body.get(2..).unwrap_or_default());
    std::array::from_fn(|_| fields.next().flatten().unwrap_or_default())
}

pub(super) fn parse_number<T: FromStr + Default>(text: &[u8]) -> T {
    str::from_utf8(text)
        .ok()
        .and_then(|text| text.parse().ok())
        .unwrap_or_default()
}

impl Session {
    fn write_step(&mut self, step: Step, sql: &[u8]) {
        self.write_buffer.query(sql);
        self.internal.steps.push_back(step);
    }

    /// Returns false if it is not time to.
    pub(super) fn prepare_sentinel(&mut self) -> bool {
        let is_due = self.status == TransactionStatus::Idle
            && !self.is_unsynced
            && self
                .cache
                .sentinel
                .start_preparation(self.get_settings_key());
        if is_due {
            let (name, buffer) = (
                self.cache.name(sentinel::SENTINEL_ID),
                &mut self.write_buffer,
            );
            buffer.close_statement(&name);
            buffer.run_unnamed(sentinel::SETTING_SQL.as_bytes());
            buffer.parse(&name, sentinel::SENTINEL_SQL.as_bytes(), &[]);
            buffer.sync();
            // The setting has ended with that transaction. Any change from here on invalidates the sentinel.
            buffer.describe_statement(&name);
            buffer.run_unnamed(sentinel::CONDITION_SQL.as_bytes());
            buffer.sync();
            self.internal.steps.extend([Step::Sentinel; 2]);
            self.count_round_trip();
        }
        is_due
    }

    pub fn take_validation_error(&mut self) -> Option<ValidationError> {
        self.internal.errors.pop_front()
    }

    /// Returns `error` if it also made the server skip the request that follows the pending commands.
    pub(super) fn read_internal_error(
        &mut self,
        error: Diagnostic,
        now: Timestamp,
    ) -> Option<Diagnostic> {
        while self.internal.is_sync_shared() {
            self.internal.record_error(error.clone());
            self.finish_internal_step(now);
        }
        if !self.internal.is_running() {
            return Some(error);
        }
        self.internal.record_error(error);
        None
    }

    pub(super) fn read_internal_message(
        &mut self,
        message: &Message,
        now: Timestamp,
    ) -> ReadResult<()> {
        let (internal, body) = (
            &mut self.internal,
            self.read_buffer.slice(message.body.clone()),
        );
        match (message.kind, internal.steps.front_mut()) {
            (
                b'D',
                Some(
                    &mut step @ (Step::Identity
                    | Step::LoginState
                    | Step::LoginSettings
                    | Step::ConnectionCount),
                ),
            ) => {
                let is_valid = self.login.read_row(step, body).is_some();
                internal.require(is_valid, ValidationError::NotClean(step));
            }
            (b'D', Some(&mut step @ Step::Reset { discards_temp, .. })) => {
                let [temp_schema, role] = split_row(body);
                self.residue.has_temp_schema = temp_schema != b"0";
                internal.require(
                    discards_temp || temp_schema == b"0",
                    ValidationError::TempSchema,
                );
                internal.require(
                    self.login.is_role_restored(role),
                    ValidationError::NotClean(step),
                );
            }
            (b'D', Some(Step::Sentinel)) => self.cache.sentinel.mark_valid(),
            (b'D', Some(Step::ServerRole)) => {
                let [is_in_recovery, read_only] = split_row(body);
                let role = (is_in_recovery == b"t", read_only == b"on");
                let is_same = *internal.server_role.get_or_insert(role) == role;
                internal.require(is_same, ValidationError::RoleChanged);
            }
            (b'D', Some(step @ (Step::Fingerprint | Step::Catalog))) => {
                if internal.catalog_load.read_row(body) {
                    *step = Step::Catalog;
                }
            }
            (
                b'C',
                Some(Step::Reset {
                    preamble_count: count @ 1..,
                    ..
                }),
            ) => *count -= 1,
            (
                b'C',
                Some(Step::Reset {
                    completed_count, ..
                }),
            ) => {
                let expected = sql::RESET
                    .get(usize::from(*completed_count))
                    .map(|(_, tag)| tag.as_bytes());
                *completed_count = completed_count.saturating_add(1);
                internal.require(
                    Body(body).string() == expected,
                    ValidationError::NotClean(Step::Cleanup),
                );
            }
            (b'C', Some(Step::Guarded(_, Terminator::Commit))) if body == b"COMMIT\0" => {
                self.finish_internal_step(now)
            }
            (b'1' | b'2' | b'T' | b'D' | b'C' | b'I' | b't' | b'n', _) => {}
            _ => return Err(unexpected_message(message.kind)),
        }
        Ok(())
    }

    pub(super) fn finish_internal_step(&mut self, now: Timestamp) {
        let Some(step) = self.internal.steps.pop_front() else {
            return;
        };
        if self.internal.steps.is_empty() {
            let guard = &mut self.internal.guard;
            (guard.parameters, guard.deadline, guard.must_wait) = (None, None, false);
        }
        match step {
            Step::Ping => return,
            Step::Guarded(command, _) => self.finish_guarded_step(command, now),
            Step::Fingerprint | Step::Catalog => {
                let has_failed = self.internal.errors.iter().any(
                    |error| matches!(error, ValidationError::Refused(failed, _) if *failed == step),
                );
                return self.internal.catalog_load.finish_step(has_failed);
            }
            Step::Reset {
                completed_count, ..
            } => {
                self.internal.require(
                    usize::from(completed_count) == sql::RESET.len(),
                    ValidationError::NotClean(step),
                );
                self.internal.is_reset_verified = self.internal.errors.is_empty();
                self.round_trip = self.round_trip.min(now - self.last_alive);
                // These were sent before UNLISTEN took effect.
                self.notifications.clear();
            }
            _ => {}
        }
        self.internal.require(
            self.status == TransactionStatus::Idle,
            ValidationError::NotClean(step),
        );
    }
}
