//! Answering a borrower's request at once, when its result is known and it has no effect to await.

use std::sync::Mutex;

use super::borrower::RequestEffects;
use super::internal::{GuardedCommand, Terminator};
use super::parameters::ParameterStatuses;
use super::query::Visibility;
use super::{LOW_LATENCY_THRESHOLD, Reply, Session, TransactionStatus};
use crate::bounded_cache::BoundedCache;
use crate::io::clock::Timestamp;
use crate::io::lock;
use crate::postgres::analysis::{Argument, Command, Flags, SettingChange, StatementKind};
use crate::postgres::protocol::{CommandTag, ResultFormats, UNNAMED};
use crate::postgres::request::Query;
use crate::postgres::sql::Sql;

const MAX_DEFERRED_SAVEPOINTS: usize = 16;
/// With a server on the same host, more checks would cost more than the round trip that they save.
const MAX_LOCAL_WRITE_CHECKS: u8 = 2;
const MAX_KNOWN_SETTINGS_BYTES: usize = 1 << 20;
const MAX_SETTING_BYTES: usize = 1024;

/// The changes to settings that have succeeded in a pool, each with what the server then reported.
pub(crate) struct KnownSettings(Mutex<BoundedCache<Vec<u8>, ParameterStatuses>>);

impl Default for KnownSettings {
    fn default() -> Self {
        Self(Mutex::new(BoundedCache::new(MAX_KNOWN_SETTINGS_BYTES)))
    }
}

impl KnownSettings {
    pub(super) fn insert(&self, key: Vec<u8>, parameters: ParameterStatuses) {
        let weight = key.len();
        lock(&self.0).insert(key, parameters, weight);
    }

    pub(super) fn clear(&self) {
        *lock(&self.0) = BoundedCache::new(MAX_KNOWN_SETTINGS_BYTES);
    }
}

/// Whether it needs no privilege, names no object that must exist, and is invisible to other sessions.
fn always_succeeds(change: &SettingChange) -> bool {
    let (Argument::Text(name), Argument::Text(is_local)) = (&change.name, &change.is_local) else {
        return false;
    };
    **is_local == *b"false"
        && (name.contains(&b'.')
            || matches!(
                &**name,
                b"client_encoding"
                    | b"timezone"
                    | b"search_path"
                    | b"datestyle"
                    | b"intervalstyle"
                    | b"statement_timeout"
                    | b"lock_timeout"
                    | b"idle_in_transaction_session_timeout"
                    | b"synchronous_commit"
                    | b"work_mem"
                    | b"jit"
                    | b"characteristics"
                    | b"default_transaction_isolation"
                    | b"default_transaction_read_only"
                    | b"standard_conforming_strings"
                    | b"client_min_messages"
                    | b"bytea_output"
                    | b"extra_float_digits"
            ))
}

fn get_single_command(query: &Query) -> Option<&Command> {
    let summary = query.sql.summary();
    let is_single = summary.statement_count == 1
        && query.more_params.is_empty()
        && query.pipeline.is_none()
        && query.sql_to_parse.is_none();
    summary
        .commands
        .first()
        .filter(|_| is_single)
        .map(|indexed| &indexed.command)
}

impl Session {
    /// A listener would receive notifications inside the transaction, and a client that knows the
    /// backend's pid can expect BEGIN to report its termination.
    pub(super) fn can_defer_begin(&self, now: Timestamp) -> bool {
        self.deferred_begin.is_none()
            && self.status == TransactionStatus::Idle
            && (self.is_presumed_alive(now) || self.may_reconnect(now))
            && !self
                .borrower
                .flags
                .intersects(Flags::HOLDS_STATE | Flags::OBSERVES_BACKEND_PID)
    }

    /// Whether the open transaction has provably only read, so that its end changes nothing.
    pub(crate) fn can_defer_transaction_end(&self, now: Timestamp) -> bool {
        self.status == TransactionStatus::Open
            && !self.borrower.needs_write_check
            && self.is_presumed_alive(now)
            && self.has_only_read(now)
    }

    /// According to the analysis, which can be 2 seconds behind another client's DDL.
    fn has_only_read(&self, now: Timestamp) -> bool {
        Flags::READ_ONLY.contains(self.borrower.transaction_flags)
            && !self.borrower.has_transaction_parameters
            && self.is_catalog_current(now)
            && self.can_guard()
            && self.find_session_pin(now).is_none()
    }

    /// Whether a query in a transaction should carry the check that lets its end be deferred.
    pub(super) fn should_check_writes(&self, query: &Query, now: Timestamp) -> bool {
        query.sql.is_plain()
            && query.more_params.is_empty()
            && query.pipeline.is_none()
            && self.borrower.needs_write_check
            && (self.round_trip >= LOW_LATENCY_THRESHOLD
                || self.borrower.write_check_count < MAX_LOCAL_WRITE_CHECKS)
            && self.has_only_read(now)
    }

    /// Sends COMMIT or ROLLBACK, and does not wait for it.
    pub(super) fn defer_transaction_end(&mut self, query: &Query, visibility: Visibility) {
        self.write_guarded(
            GuardedCommand::TransactionEnd,
            Terminator::Sync,
            |session| {
                session.write_buffer.run_unnamed(query.sql.as_bytes());
            },
        );
        (self.status, self.internal.guard.needs_flush) = (TransactionStatus::Idle, true);
        let is_commit = query.sql.kind() == StatementKind::Commit;
        self.complete_locally(
            query,
            if is_commit { "COMMIT" } else { "ROLLBACK" },
            visibility,
        );
    }

    /// Leaves a SAVEPOINT or RELEASE for the next request. Returns false if `query` must run now.
    pub(super) fn defer_savepoint(
        &mut self,
        query: &Query,
        visibility: Visibility,
        now: Timestamp,
    ) -> bool {
        let tag = match get_single_command(query) {
            Some(Command::Savepoint(name)) if is_plain_savepoint_command(&query.sql, name) => {
                "SAVEPOINT"
            }
            Some(Command::Release(name))
                if is_plain_savepoint_command(&query.sql, name)
                    && self.borrower.settings.has_savepoint(name) =>
            {
                "RELEASE"
            }
            _ => return false,
        };
        let can_defer = query.params.is_empty()
            && (self.status == TransactionStatus::Open || self.deferred_begin.is_some())
            && (self.is_presumed_alive(now) || self.deferred_begin.is_some())
            && self.borrower.settings.is_complete()
            && !self.borrower.is_observed
            && self.deferred_savepoints.len() < MAX_DEFERRED_SAVEPOINTS;
        if can_defer {
            self.deferred_savepoints.push(query.sql.as_bytes().to_vec());
            self.complete_locally(query, tag, visibility);
        }
        can_defer
    }

    /// Identifies a change to settings outside a transaction, with the state that it starts from.
    pub(super) fn build_setting_key(
        &self,
        query: &Query,
        request: &RequestEffects,
    ) -> Option<Vec<u8>> {
        let Command::Set(_) = get_single_command(query)? else {
            return None;
        };
        let (sql, params) = (query.sql.as_bytes(), &query.params);
        let is_eligible = self.status == TransactionStatus::Idle
            && self.deferred_begin.is_none()
            && !request
                .effects
                .flags
                .intersects(Flags::SESSION_STATE | Flags::OBSERVES_TEMP_SCHEMA)
            && sql.len() + params.encoded.len() <= MAX_SETTING_BYTES;
        let state = (self.login.server_id, self.borrower.settings.hash(), params);
        let mut key =
            is_eligible.then(|| [self.parameters().as_bytes(), b"\0", sql, b"\0"].concat())?;
        postcard::to_extend(&state, &mut key).ok()?;
        Some(key)
    }

    /// Writes a change to settings that has succeeded before. Returns false if `query` must be awaited.
    pub(super) fn defer_setting(
        &mut self,
        query: &Query,
        request: &RequestEffects,
        key: &[u8],
        visibility: Visibility,
        now: Timestamp,
    ) -> bool {
        let indexed = &query.sql.summary().commands[0];
        // A replayed statement has no reader, and is awaited on the next connection if it fails.
        let is_result_known = visibility != Visibility::Visible
            || (query.sql.kind() != StatementKind::Plain
                && matches!(&indexed.command, Command::Set(changes) if changes.iter().all(always_succeeds)));
        let can_defer = is_result_known
            && self.can_guard()
            && (self.is_presumed_alive(now) || self.may_reconnect(now))
            && self.find_session_pin(now).is_none();
        let known = self.known_settings.as_ref().filter(|_| can_defer);
        let Some(parameters) = known.and_then(|known| lock(&known.0).get(key).cloned()) else {
            return false;
        };
        self.record_request_start(query, request, now);
        self.write_guarded(
            GuardedCommand::Setting,
            Terminator::RemovableSync,
            |session| {
                let types: Vec<_> = query
                    .params
                    .declared
                    .iter()
                    .map(|declared| declared.oid)
                    .collect();
                let buffer = &mut session.write_buffer;
                buffer.parse(UNNAMED, query.sql.as_bytes(), &types);
                buffer.bind(UNNAMED, UNNAMED, &query.params, ResultFormats::default());
                buffer.execute(UNNAMED);
            },
        );
        self.save_initial_parameters();
        self.internal.guard.parameters = Some(parameters);
        let is_reset = indexed
            .sql
            .first()
            .is_some_and(|byte| byte.eq_ignore_ascii_case(&b'r'));
        self.complete_locally(query, if is_reset { "RESET" } else { "SET" }, visibility);
        true
    }

    /// Makes the socket readable for a result that no response carries. Returns false if there is none.
    pub(crate) fn ping_if_answered_locally(&mut self) -> bool {
        let is_needed = !self.local_replies.is_empty();
        if is_needed && !self.is_waiting() {
            self.ping_in_transaction();
        }
        is_needed
    }

    pub(super) fn save_initial_parameters(&mut self) {
        if self.borrower.initial_parameters.is_none() {
            self.borrower.initial_parameters = Some(self.parameters().clone());
        }
    }

    fn complete_locally(&mut self, query: &Query, tag: &str, visibility: Visibility) {
        let tag = CommandTag::new(tag);
        self.record_completion(query, 0, &tag);
        self.record_request_end(query, Flags::empty(), false);
        if visibility == Visibility::Visible {
            self.local_replies
                .extend([Reply::Complete(tag), Reply::Done]);
        }
    }
}

/// Whether the server certainly parses it: only its keywords precede `name`, which cannot be reserved.
fn is_plain_savepoint_command(sql: &Sql, name: &[u8]) -> bool {
    let mut words = sql.as_bytes().split(|&byte| byte == b' ');
    let last = words.next_back().unwrap_or_default();
    let is_quoted = last
        .strip_prefix(b"\"")
        .and_then(|rest| rest.strip_suffix(b"\""))
        == Some(name);
    let is_identifier = name.first().is_some_and(u8::is_ascii_alphabetic)
        && name
            .iter()
            .all(|&byte| byte.is_ascii_alphanumeric() || byte == b'_');
    let keywords = sql.as_bytes()[..sql.as_bytes().len() - last.len()].to_ascii_lowercase();
    // No reserved word contains a digit.
    is_identifier
        && (is_quoted || (last.eq_ignore_ascii_case(name) && name.iter().any(u8::is_ascii_digit)))
        && matches!(
            &*keywords,
            b"savepoint " | b"release " | b"release savepoint "
        )
}
