//! Moving a borrower to another connection, when this one has state that it could observe.
//!
//! While a connection has a temporary schema or custom settings that its borrower did not create, the
//! borrower must stay movable. So it moves before it observes them, and before any work that cannot be replayed.

use std::cell::LazyCell;
use std::hash::BuildHasher;

use super::borrower::{BorrowerState, RequestEffects};
use super::{HiddenRequest, Purpose, Session, SettingsLog, TransactionStatus};
use crate::pool::Tags;
use crate::postgres::analysis::{Command, CustomSetting, Flags, StatementKind};
use crate::postgres::request::{Query, Request};
use crate::postgres::sql::Sql;

const TEMP_SCHEMA_TAG: u64 = 1 << 63;
const COMPILED_FUNCTION_TAG: u64 = 1 << 62;
/// `lastval` and `currval` cannot be reproduced either.
const PINS_SESSION: Flags = Flags::SESSION_STATE
    .union(Flags::ADVANCES_SEQUENCE)
    .union(Flags::OBSERVES_BACKEND_PID);
const PINS_TRANSACTION: Flags = Flags::WRITES.union(Flags::READS_START_TIME);

fn to_tags<'a>(names: impl IntoIterator<Item = &'a CustomSetting>) -> u64 {
    let hasher = foldhash::quality::FixedState::default();
    names
        .into_iter()
        .fold(0, |tags, name| tags | 1 << (hasher.hash_one(name) % 62))
}

fn to_tag(is_set: bool, tag: u64) -> u64 {
    if is_set { tag } else { 0 }
}

impl Session {
    /// The state that the next borrower would inherit.
    pub(crate) fn tags(&self) -> Tags {
        Tags(
            to_tags(&self.residue.defined_settings)
                | to_tag(self.residue.has_temp_schema, TEMP_SCHEMA_TAG)
                | to_tag(self.residue.has_compiled_function, COMPILED_FUNCTION_TAG),
        )
    }

    fn is_movable(&self) -> bool {
        let borrower = &self.borrower;
        !borrower.flags.intersects(PINS_SESSION)
            && !borrower.transaction_flags.intersects(PINS_TRANSACTION)
            && borrower.settings.is_complete()
            && !self.is_unsynced
    }

    fn prevents_move(&self, query: &Query, request: &RequestEffects) -> bool {
        let (summary, flags) = (query.sql.summary(), request.effects.flags);
        let is_in_transaction = self.status() != TransactionStatus::Idle
            || summary
                .commands
                .iter()
                .any(|indexed| indexed.command == Command::Begin);
        let takes_snapshot =
            (self.may_use_snapshot() || request.raises_isolation) && summary.takes_snapshot();
        flags.intersects(PINS_SESSION)
            || (is_in_transaction && (flags.intersects(PINS_TRANSACTION) || takes_snapshot))
            || self.borrower.settings.is_full()
            || query.ends_with_flush()
    }

    /// If `query` must not run here, returns the tags that its next connection may have.
    pub(super) fn find_required_move(
        &self,
        query: &Query,
        request: &RequestEffects,
    ) -> Option<Tags> {
        let (effects, borrower) = (&request.effects, &self.borrower);
        let prevents_move = LazyCell::new(|| self.prevents_move(query, request));
        // A borrower that creates temporary objects would have a temporary schema on any backend.
        let avoids_temp_schema = || {
            effects.flags.contains(Flags::OBSERVES_TEMP_SCHEMA)
                || (!effects.flags.contains(Flags::USES_TEMP_SCHEMA) && *prevents_move)
        };
        // Other DDL would prevent the move that a later statement of a migration needs.
        let alters_type = effects.flags.contains(Flags::ALTERS_TYPE)
            || (self.residue.has_copied_column_type
                && effects
                    .flags
                    .intersects(Flags::CHANGES_CATALOG | Flags::REDEFINES_COPIED_COLUMN));
        let mut inherited = self.residue.defined_settings.iter().filter(|name| {
            !borrower.defined_settings.contains(name) && !borrower.own_settings.contains(name)
        });
        let is_read = |name| {
            effects.flags.contains(Flags::READS_ANY_CUSTOM_SETTING) || effects.reads.contains(name)
        };
        let must_move = (self.residue.has_temp_schema && avoids_temp_schema())
            || (alters_type && self.residue.has_compiled_function)
            || inherited
                .any(|name| is_read(name) || (!request.defines.contains(name) && *prevents_move));
        // In a failed transaction, only a script can get past its first statement.
        let can_run =
            self.status != TransactionStatus::Failed || query.sql.summary().statement_count > 1;
        (must_move && can_run && self.is_movable()).then(|| {
            let unread = request.defines.iter().filter(|name| !is_read(name));
            Tags(
                to_tags(borrower.defined_settings.iter().chain(unread))
                    | to_tag(!avoids_temp_schema(), TEMP_SCHEMA_TAG)
                    | to_tag(!alters_type, COMPILED_FUNCTION_TAG),
            )
        })
    }

    /// Moves the borrower's pending requests, and those that reproduce its state, to a session
    /// without a connection. [`Self::attach`] continues it.
    pub(crate) fn detach(&mut self) -> Self {
        let mut detached = Self::new(&[], 0, [0; 3]);
        detached.parameters = self.parameters().clone();
        detached.queued = self.queued.take();
        detached.borrower = BorrowerState {
            settings: self.settings_log(),
            is_retrying: self.has_guard_failed(),
            is_observed: self.borrower.is_observed,
            has_lost_sequences: self.borrower.has_lost_sequences
                || self.borrower.flags.contains(Flags::ADVANCES_SEQUENCE),
            ..BorrowerState::default()
        };
        // A local RESET defines a custom setting and changes no value.
        let calls: Vec<_> = self
            .borrower
            .defined_settings
            .iter()
            .filter(|name| !self.borrower.settings.sets(name.as_str().as_bytes()))
            .map(|name| format!("pg_catalog.set_config('{}', NULL, true)", name.as_str()))
            .collect();
        let define = (!calls.is_empty()).then(|| {
            Request::Script(Sql::trusted(
                format!("SELECT {}", calls.join(", ")).as_bytes(),
            ))
        });
        let begin = match (self.deferred_begin.take(), self.status) {
            (None, TransactionStatus::Open | TransactionStatus::Failed) => {
                Some(self.borrower.begin_sql.clone())
            }
            (deferred, _) => deferred,
        };
        let log = self
            .borrower
            .settings
            .to_requests(begin.as_deref().map(Sql::trusted));
        detached.push_replay(define.into_iter().chain(log));
        // The rest of an earlier replay.
        let pending = self.hidden_requests.drain(..);
        detached.hidden_requests.extend(
            pending.filter(|hidden| {
                matches!(hidden.purpose, Purpose::Replay | Purpose::FailTransaction)
            }),
        );
        if self.status == TransactionStatus::Failed {
            detached.queue_transaction_failure();
        }
        detached
    }

    /// The tags of the connections on which the borrower's settings can be replayed.
    pub(crate) fn get_replay_tags(&self) -> Tags {
        Tags(!to_tag(
            self.borrower.settings.sets(b"temp_buffers"),
            TEMP_SCHEMA_TAG,
        ))
    }

    /// Whether idle connections to other databases can block the queued request.
    pub(crate) fn has_queued_database_command(&self) -> bool {
        matches!(&self.queued, Some(Request::Script(sql) | Request::Query(Query { sql, .. })) if sql.kind() == StatementKind::Database)
    }

    pub(crate) fn count_move(&mut self) {
        self.counters.moves += 1;
    }

    /// Whether a guard failed on the borrower's previous connection.
    pub(crate) fn is_retrying(&self) -> bool {
        self.borrower.is_retrying
    }

    /// Makes the borrow and its first request wait for every command.
    pub(crate) fn set_retrying(&mut self, is_retrying: bool) {
        self.borrower.is_retrying = is_retrying;
    }

    pub(super) fn queue_transaction_failure(&mut self) {
        if self
            .hidden_requests
            .back()
            .is_none_or(|last| last.purpose != Purpose::FailTransaction)
        {
            let sql = Sql::trusted(b"SELECT 1 / 0 /* rpool restores a failed transaction */");
            self.hidden_requests.push_back(HiddenRequest {
                request: Request::Script(sql),
                purpose: Purpose::FailTransaction,
            });
        }
    }

    /// The index of the BEGIN that starts the replay of a transaction.
    pub(super) fn find_replayed_begin(&self) -> Option<usize> {
        self.hidden_requests
            .iter()
            .position(|hidden| matches!(hidden.request, Request::Begin(_)))
    }

    /// For a detached session. The replay waits for the next request.
    pub(crate) fn needs_connection(&self) -> bool {
        self.queued.is_some()
    }

    pub(crate) fn attach(&mut self, detached: &mut Self) {
        self.hidden_requests = std::mem::take(&mut detached.hidden_requests);
        self.queued = detached.queued.take();
        self.borrower.is_observed = detached.borrower.is_observed;
        self.borrower.has_lost_sequences = detached.borrower.has_lost_sequences;
    }

    /// Runs the statements of `log` before the next request.
    pub fn replay_settings(&mut self, log: &SettingsLog) {
        self.push_replay(log.to_requests(None));
    }

    fn push_replay(&mut self, requests: impl Iterator<Item = Request>) {
        self.hidden_requests
            .extend(requests.map(|request| HiddenRequest {
                request,
                purpose: Purpose::Replay,
            }));
    }
}
