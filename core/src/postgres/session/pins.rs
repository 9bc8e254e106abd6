//! The state that keeps a borrower on its connection under `pool_mode=transaction`.

use std::time::Duration;

use super::{Purpose, Session, TransactionStatus};
use crate::io::clock::Timestamp;
use crate::postgres::analysis::Flags;
use crate::postgres::sql::Sql;

/// Until a pool has seen `lastval` or `currval`, an INSERT pins only this long, so that it does not
/// pin a queue worker for ever.
const SEQUENCE_PIN_TIME: Duration = Duration::from_secs(5);

/// Why a connection cannot be revoked. The value is an index into [`Self::NAMES`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PinReason {
    Transaction,
    AdvisoryLock,
    Listen,
    Cursor,
    TemporaryObject,
    PreparedStatement,
    Setting,
    Sequence,
    BackendPid,
    Unanalyzed,
}

impl PinReason {
    pub const NAMES: &[&str] = &[
        "transaction",
        "advisory_lock",
        "listen",
        "cursor",
        "temporary_object",
        "prepared_statement",
        "setting",
        "sequence",
        "backend_pid",
        "unanalyzed",
    ];
}

/// The state that can end before the release, each with the rows that show that it still exists.
const RELEASABLE_STATE: [(Flags, PinReason, &str); 5] = [
    (
        Flags::HOLDS_LOCK,
        PinReason::AdvisoryLock,
        "pg_catalog.pg_locks WHERE locktype = 'advisory' AND pid = pg_catalog.pg_backend_pid()",
    ),
    (
        Flags::LISTENS,
        PinReason::Listen,
        "pg_catalog.pg_listening_channels()",
    ),
    (
        Flags::HOLDS_CURSOR,
        PinReason::Cursor,
        "pg_catalog.pg_cursors WHERE is_holdable",
    ),
    (
        Flags::USES_TEMP_SCHEMA,
        PinReason::TemporaryObject,
        "pg_catalog.pg_depend WHERE refclassid = 2615 AND refobjid = pg_catalog.pg_my_temp_schema()",
    ),
    (
        Flags::PREPARES,
        PinReason::PreparedStatement,
        "pg_catalog.pg_prepared_statements WHERE from_sql",
    ),
];

impl Session {
    /// For a session between two requests. `None` if another connection can continue it.
    pub(crate) fn find_pin(&self, now: Timestamp) -> Option<PinReason> {
        let is_in_transaction = self.status != TransactionStatus::Idle || self.is_unsynced;
        self.find_session_pin(now)
            .or(is_in_transaction.then_some(PinReason::Transaction))
    }

    /// The state that outlasts the open transaction.
    pub(super) fn find_session_pin(&self, now: Timestamp) -> Option<PinReason> {
        let (borrower, link) = (&self.borrower, &self.catalog_link);
        let flags = borrower.flags - borrower.released_flags;
        // The catalog does not know the objects that the borrower has changed.
        let is_unanalyzed = flags.intersects(Flags::UNRESETTABLE | Flags::CHANGES_CATALOG)
            || (flags.contains(Flags::CHANGES_RELATIONS)
                && borrower.settings.mentions_temp_schema())
            || (borrower.has_unresolved_statements
                && (link.snapshot.is_none() || link.checked_at < borrower.unverified_at));
        let has_sequence_state = flags.contains(Flags::ADVANCES_SEQUENCE)
            && (borrower.sequence_pin_end.is_some_and(|end| now < end) || link.reads_sequences);
        let held = RELEASABLE_STATE
            .iter()
            .find(|(flag, ..)| flags.intersects(*flag));
        Some(match held {
            _ if is_unanalyzed => PinReason::Unanalyzed,
            _ if flags.intersects(Flags::HIDES_SETTING) || !borrower.settings.is_complete() => {
                PinReason::Setting
            }
            Some(&(_, reason, _)) => reason,
            None if !self.notifications.is_empty() => PinReason::Listen,
            None if borrower.is_observed || flags.contains(Flags::OBSERVES_BACKEND_PID) => {
                PinReason::BackendPid
            }
            None if has_sequence_state => PinReason::Sequence,
            None => return None,
        })
    }

    pub(crate) fn get_sequence_pin_end(&self) -> Option<Timestamp> {
        self.borrower.sequence_pin_end
    }

    /// Whether the borrower continues on another connection if this one turns out to be lost or outdated.
    pub(super) fn may_reconnect(&self, now: Timestamp) -> bool {
        self.login.is_reusable
            && !self.borrower.is_retrying
            && (!self.borrower.has_sent_request
                || (self.login.is_shared && self.find_pin(now).is_none()))
    }

    /// Records that the driver has revealed the backend's pid or the socket.
    pub(crate) fn mark_observed(&mut self) {
        self.borrower.is_observed = true;
    }

    /// `flags` are those of a request that is about to run.
    pub(super) fn record_pins(&mut self, flags: Flags, has_returning: bool, now: Timestamp) {
        let borrower = &mut self.borrower;
        borrower.released_flags -= flags;
        // A temporary table can be dropped on commit.
        borrower.may_have_released |=
            flags.intersects(Flags::RELEASES_STATE | Flags::USES_TEMP_SCHEMA);
        if flags.contains(Flags::ADVANCES_SEQUENCE) && !has_returning {
            borrower.sequence_pin_end = Some(now + SEQUENCE_PIN_TIME);
        }
        self.catalog_link.reads_sequences |=
            flags.contains(Flags::READS_SEQUENCE) && !flags.contains(Flags::UNRESETTABLE);
    }

    /// Asks the server whether the state that pins the borrower has ended, if a request may have
    /// ended it. Returns false if nothing was sent.
    pub(super) fn start_pin_check(&mut self, now: Timestamp) -> bool {
        let is_due = self.login.is_shared
            && self.status == TransactionStatus::Idle
            && !self.is_unsynced
            && std::mem::take(&mut self.borrower.may_have_released);
        let is_releasable = |pin| RELEASABLE_STATE.iter().any(|&(_, reason, _)| reason == pin);
        if !is_due || !self.find_session_pin(now).is_some_and(is_releasable) {
            return false;
        }
        let flags = self.borrower.flags - self.borrower.released_flags;
        let conditions: Vec<_> = RELEASABLE_STATE
            .iter()
            .filter(|(flag, ..)| flags.intersects(*flag))
            .map(|(.., rows)| format!("EXISTS (SELECT FROM {rows})"))
            .collect();
        if conditions.is_empty() {
            return false;
        }
        let sql = format!("SELECT WHERE {}", conditions.join(" OR "));
        self.send_hidden(Sql::trusted(sql.as_bytes()), Purpose::CheckPins, now);
        true
    }

    pub(super) fn mark_state_released(&mut self) {
        self.borrower.released_flags = RELEASABLE_STATE.iter().map(|&(flag, ..)| flag).collect();
    }
}
