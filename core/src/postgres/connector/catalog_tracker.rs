//! A pool's knowledge of its servers' catalogs, which all its connections share.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use crate::io::clock::Timestamp;
use crate::io::lock;
use crate::postgres::analysis::is_disabled_for_test;
use crate::postgres::session::{CatalogOutage, CatalogSnapshot, Fingerprint, Mode, Session};

const TRANSIENT_RETRY_DELAY: Duration = Duration::from_secs(1);
const PERMANENT_RETRY_DELAY: Duration = Duration::from_secs(60);
/// How long other connections wait for a load before they start their own.
const MAX_LOAD_WAIT: Duration = Duration::from_secs(3);
/// A server's state is dropped when it is this old and another server is added, as after a restart.
const UNUSED_SERVER_TTL: Duration = Duration::from_secs(120);

#[derive(Default)]
struct ServerState {
    server_id: i64,
    /// `None` until it is loaded, and from a change until it is loaded again.
    snapshot: Option<Arc<CatalogSnapshot>>,
    checked_at: Timestamp,
    latest: Option<Fingerprint>,
    fingerprint_sent_at: Timestamp,
    reads_sequences: bool,
    outage: CatalogOutage,
    /// The token and the start of the load in progress.
    load: (Weak<()>, Timestamp),
}

impl ServerState {
    fn record_fingerprint(&mut self, new: Fingerprint) {
        if self
            .latest
            .is_some_and(|latest| latest.sent_at > new.sent_at)
        {
            return;
        }
        self.latest = Some(new);
        let Some(old) = self
            .snapshot
            .as_ref()
            .map(|snapshot| snapshot.fingerprint)
            .filter(|old| old.sent_at <= new.sent_at)
        else {
            return;
        };
        let has_same_columns =
            (old.watch_hash == new.watch_hash).then_some(old.columns == new.columns);
        let is_changed = (old.code, old.relations) != (new.code, new.relations)
            || has_same_columns == Some(false);
        if is_changed && !is_disabled_for_test("fingerprint") {
            self.snapshot = None;
        } else if has_same_columns.is_some() {
            self.checked_at = self.checked_at.max(new.sent_at);
        }
    }

    fn install(&mut self, snapshot: CatalogSnapshot) {
        self.checked_at = snapshot.fingerprint.sent_at;
        self.snapshot = Some(Arc::new(snapshot));
    }

    /// Whether a new login would now be refused, or start with other settings.
    fn has_login_changed(&self, session: &Session) -> bool {
        let login = &session.login;
        let latest = self
            .latest
            .filter(|latest| latest.sent_at >= login.ready_at && login.mode == Mode::Direct);
        latest.is_some_and(|latest| {
            !latest.can_log_in
                || Some(latest.login) != login.fingerprint
                || latest.login_changed_at > login.server_time
        })
    }
}

/// What a connection does next to get a current catalog.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum CatalogStatus {
    Current,
    /// The server refused to return it, and it is not time to retry.
    Unreadable,
    /// A query was written to the session.
    QuerySent,
    /// Another connection is loading it.
    Loading,
}

#[derive(Default)]
pub(super) struct CatalogTracker {
    servers: Mutex<Vec<ServerState>>,
    /// The loads that no release has reported yet.
    pub load_count: AtomicU64,
}

impl CatalogTracker {
    fn with_server<T>(&self, server_id: i64, callback: impl FnOnce(&mut ServerState) -> T) -> T {
        let mut servers = lock(&self.servers);
        let index = servers
            .iter()
            .position(|server| server.server_id == server_id)
            .unwrap_or_else(|| {
                let now = Timestamp::now();
                servers.retain(|server| now - server.fingerprint_sent_at < UNUSED_SERVER_TTL);
                servers.push(ServerState {
                    server_id,
                    ..ServerState::default()
                });
                servers.len() - 1
            });
        callback(&mut servers[index])
    }

    /// Merges what `session` and the pool know. The session may have come from another process.
    pub fn synchronize(&self, session: &mut Session) {
        let (fingerprint, loaded) = session.take_catalog_results();
        self.with_server(session.login.server_id, |server| {
            // Another process may have run the fingerprint query.
            let imported = session.catalog_link.latest.filter(|imported| {
                server
                    .latest
                    .is_none_or(|latest| latest.sent_at < imported.sent_at)
            });
            imported
                .into_iter()
                .chain(fingerprint)
                .for_each(|fingerprint| server.record_fingerprint(fingerprint));
            if let Some(snapshot) = loaded {
                server.install(snapshot);
                self.load_count.fetch_add(1, Ordering::Relaxed);
            }
            let link = &mut session.catalog_link;
            if server
                .snapshot
                .as_ref()
                .is_some_and(|snapshot| Some(snapshot.fingerprint.sent_at) == link.snapshot_id)
            {
                server.checked_at = server.checked_at.max(link.checked_at);
            }
            server.fingerprint_sent_at = server.fingerprint_sent_at.max(link.fingerprint_sent_at);
            if link.outage.retry_at > server.outage.retry_at {
                server.outage = link.outage;
            }
            (link.checked_at, link.fingerprint_sent_at, link.outage) =
                (server.checked_at, server.fingerprint_sent_at, server.outage);
            server.reads_sequences |= link.reads_sequences;
            (link.latest, link.reads_sequences) = (server.latest, server.reads_sequences);
            session.set_catalog(server.snapshot.as_ref());
            session.catalog_link.is_outdated |= server.has_login_changed(session);
        });
    }

    /// Writes the next query that a synchronized session needs, if it needs one.
    pub fn advance(&self, session: &mut Session, now: Timestamp) -> CatalogStatus {
        if session.continue_catalog_load(now) {
            return CatalogStatus::QuerySent;
        }
        let link = &session.catalog_link;
        if link.is_fresh(now) {
            return CatalogStatus::Current;
        }
        if now < link.outage.retry_at {
            return CatalogStatus::Unreadable;
        }
        if link.snapshot.is_some() {
            session.send_fingerprint_query(now);
            return CatalogStatus::QuerySent;
        }
        let token = self.with_server(session.login.server_id, |server| {
            let is_loading =
                server.load.0.strong_count() > 0 && now - server.load.1 < MAX_LOAD_WAIT;
            // A load may have finished since the session was synchronized.
            let token = (!is_loading && server.snapshot.is_none()).then(|| Arc::new(()))?;
            (server.load, server.fingerprint_sent_at) = ((Arc::downgrade(&token), now), now);
            Some(token)
        });
        token.map_or(CatalogStatus::Loading, |token| {
            session.start_catalog_load(token, now);
            CatalogStatus::QuerySent
        })
    }

    pub fn record_outage(&self, session: &Session, is_transient: bool, now: Timestamp) {
        let retry_at = now
            + if is_transient {
                TRANSIENT_RETRY_DELAY
            } else {
                PERMANENT_RETRY_DELAY
            };
        self.with_server(session.login.server_id, |server| {
            (server.outage, server.snapshot) = (
                CatalogOutage {
                    retry_at,
                    is_transient,
                },
                None,
            );
        });
    }

    /// Leaves the next fingerprint query to `session`, which another process is about to borrow.
    pub fn delegate_fingerprint(&self, session: &Session, now: Timestamp) {
        if session.catalog_link.is_fingerprint_due(now) {
            self.with_server(session.login.server_id, |server| {
                server.fingerprint_sent_at = now
            });
        }
    }

    /// Whether the snapshot that an imported session refers to is missing here.
    pub fn lacks_snapshot(&self, session: &Session) -> bool {
        session.catalog_link.snapshot_id.is_some_and(|id| {
            self.with_server(session.login.server_id, |server| {
                server
                    .snapshot
                    .as_ref()
                    .is_none_or(|snapshot| snapshot.fingerprint.sent_at != id)
            })
        })
    }

    pub fn import_snapshot(&self, session: &Session, snapshot: CatalogSnapshot) {
        self.with_server(session.login.server_id, |server| server.install(snapshot));
    }
}
