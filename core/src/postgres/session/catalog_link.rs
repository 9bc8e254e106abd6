//! Which version of the catalog a session's analysis, cache and backend correspond to.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::borrower::PlanSettings;
use super::{Mode, Session};
use crate::io::clock::Timestamp;
use crate::postgres::analysis::{Catalog, Effects, Flags};

/// A borrower sees every change that another client committed this long before.
pub(crate) const FRESHNESS_BOUND: Duration = Duration::from_secs(2);
pub(crate) const FINGERPRINT_INTERVAL: Duration = Duration::from_secs(1);

/// One result of the fingerprint query.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Fingerprint {
    pub sent_at: Timestamp,
    /// Functions, triggers, policies, types, operators and role memberships.
    pub code: i64,
    /// The names of the relations.
    pub relations: i64,
    /// The columns of the watched relations, and a hash of their OIDs.
    pub columns: i64,
    pub watch_hash: u64,
    /// The newest transaction id in `code` and `columns`.
    pub newest_xid: u32,
    /// Comparable with `LoginState::fingerprint`.
    pub login: i64,
    /// When the configuration was reloaded or the password expired, in the server's microseconds.
    pub login_changed_at: i64,
    pub can_log_in: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct CatalogSnapshot {
    pub catalog: Catalog,
    /// Its `sent_at` identifies the snapshot.
    pub fingerprint: Fingerprint,
}

impl CatalogSnapshot {
    /// A backend can be reused for as long as this is unchanged.
    fn generation(&self) -> (i64, i64, u64) {
        (
            self.fingerprint.code,
            self.fingerprint.columns,
            self.fingerprint.watch_hash,
        )
    }
}

/// A failure of the fingerprint query or the catalog query.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct CatalogOutage {
    pub retry_at: Timestamp,
    pub is_transient: bool,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct CatalogLink {
    #[serde(skip)]
    pub snapshot: Option<Arc<CatalogSnapshot>>,
    /// Identifies `snapshot` in another process.
    pub snapshot_id: Option<Timestamp>,
    generation: Option<(i64, i64, u64)>,
    /// `Fingerprint::relations` of the last snapshot.
    relations: i64,
    /// When `snapshot` was last known to be current.
    pub checked_at: Timestamp,
    /// When any of the pool's connections last sent the fingerprint query.
    pub fingerprint_sent_at: Timestamp,
    /// When another process lent this session while the query was not due. Those that it lends
    /// meanwhile are unknown here, so the query is left to them for one interval.
    #[serde(skip)]
    exempt_since: Timestamp,
    /// The pool's last result of it.
    pub latest: Option<Fingerprint>,
    /// A borrower of the pool has called `lastval` or `currval`.
    pub reads_sequences: bool,
    pub outage: CatalogOutage,
    /// The backend has run under an older catalog or login, so it is retired on release.
    pub is_outdated: bool,
}

impl CatalogLink {
    pub fn is_fresh(&self, now: Timestamp) -> bool {
        self.snapshot.is_some() && now - self.checked_at < FRESHNESS_BOUND
    }

    pub fn is_fingerprint_due(&self, now: Timestamp) -> bool {
        let last_time = self.checked_at.max(self.fingerprint_sent_at);
        now - last_time.max(self.exempt_since) >= FINGERPRINT_INTERVAL
    }

    pub fn mark_imported(&mut self, now: Timestamp) {
        if !self.is_fingerprint_due(now) {
            self.exempt_since = now;
        }
    }
}

impl Session {
    /// Switches to `snapshot`, or to no analysis at all.
    pub(crate) fn set_catalog(&mut self, snapshot: Option<&Arc<CatalogSnapshot>>) {
        let link = &mut self.catalog_link;
        let id = snapshot.map(|snapshot| snapshot.fingerprint.sent_at);
        let is_same = std::mem::replace(&mut link.snapshot_id, id) == id;
        if is_same && link.snapshot.is_some() == snapshot.is_some() {
            return;
        }
        link.snapshot = snapshot.cloned();
        if is_same {
            return;
        }
        let Some(snapshot) = snapshot else { return };
        link.reads_sequences |= snapshot.catalog.reads_sequences();
        let relations = std::mem::replace(&mut link.relations, snapshot.fingerprint.relations);
        if (link.generation, relations) != (Some(snapshot.generation()), link.relations) {
            self.cache.clear();
            // A new relation can precede, in the search path, one that a function's plan has resolved.
            if self.residue.plan_settings != PlanSettings::NoPlans {
                self.residue.plan_settings = PlanSettings::Mixed;
            }
        }
        if !self.residue.has_run_sql && !self.login.runs_code {
            link.generation = None;
        }
        link.is_outdated |= match link.generation.replace(snapshot.generation()) {
            Some(generation) => generation != snapshot.generation(),
            // The backend may have compiled functions before their last change.
            None => {
                (self.residue.has_run_sql || self.login.runs_code)
                    && snapshot.fingerprint.newest_xid >= self.login.xid
            }
        };
        self.residue.has_unknown_call = false;
        let references = std::mem::take(&mut self.residue.unresolved_references);
        let effects = Catalog::resolve(Some(&snapshot.catalog), &Effects::default(), &references);
        self.record_late_effects(&effects);
    }

    /// For statements that ran before the catalog was available.
    fn record_late_effects(&mut self, effects: &Effects) {
        let own_count = self.borrower.own_settings.len();
        self.record_residue(effects);
        if self.borrower.has_unresolved_statements {
            self.borrower.flags |= effects.flags;
            self.record_pins(effects.flags, false, Timestamp::now());
            self.borrower.transaction_flags |= effects.flags;
            if effects.flags.contains(Flags::RUNS_PLANS) {
                self.borrower.plan_settings = PlanSettings::Mixed;
            }
        } else {
            self.borrower.own_settings.truncate(own_count);
            self.residue.record_compilation(effects.flags);
            // An earlier borrower ran them. Its reset was a full one, except behind a proxy.
            self.residue.is_unresettable |=
                self.login.mode == Mode::Proxied && effects.flags.intersects(Flags::SESSION_STATE);
        }
    }
}
