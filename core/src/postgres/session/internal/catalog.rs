//! Reading the catalog and its fingerprint.
//!
//! A load takes two round trips. The first reads the fingerprint and the catalog. The second, which
//! a catalog without watched relations skips, adds their columns to the fingerprint.

use std::hash::BuildHasher;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Mode, Step, parse_number, split_row, sql};
use crate::io::clock::Timestamp;
use crate::postgres::analysis::{CatalogBuilder, Flags};
use crate::postgres::session::catalog_link::{CatalogSnapshot, Fingerprint};
use crate::postgres::session::{Session, TransactionStatus};

const FIRST_STATEMENT_ID: u32 = 11;

#[derive(Clone, Copy)]
pub(super) enum FingerprintStatement {
    Query,
    Assertion,
}

enum LoadPhase {
    ReadingRows(Box<CatalogBuilder>),
    NeedsColumns(Box<CatalogSnapshot>),
    ReadingColumns(Box<CatalogSnapshot>),
    Done(Box<CatalogSnapshot>),
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct CatalogLoad {
    /// The `sent_at` and `watch_hash` of the query in progress.
    sent: (Timestamp, u64),
    fingerprint: Option<Fingerprint>,
    /// With the token that tells other connections that this one is loading.
    #[serde(skip)]
    phase: Option<(LoadPhase, Arc<()>)>,
}

impl CatalogLoad {
    /// Returns true if the rows of the catalog query follow.
    pub fn read_row(&mut self, body: &[u8]) -> bool {
        let [
            kind,
            code,
            relations,
            columns,
            xid,
            login,
            login_changed_at,
            can_log_in,
        ] = split_row(body);
        if kind == b"F" {
            self.fingerprint = Some(Fingerprint {
                sent_at: self.sent.0,
                watch_hash: self.sent.1,
                code: parse_number(code),
                relations: parse_number(relations),
                columns: parse_number(columns),
                newest_xid: parse_number(xid),
                login: parse_number(login),
                login_changed_at: parse_number(login_changed_at),
                can_log_in: can_log_in == b"t",
            });
        }
        match (&mut self.phase, kind) {
            (Some((LoadPhase::ReadingRows(_), _)), b"F") => return true,
            (Some((LoadPhase::ReadingRows(builder), _)), _) => {
                builder.add_row(split_row(body));
                return true;
            }
            // The other parts stay those of the first query, so a change in between is detected.
            (Some((LoadPhase::ReadingColumns(snapshot), _)), b"C") => {
                let fingerprint = &mut snapshot.fingerprint;
                fingerprint.columns = parse_number(columns);
                fingerprint.watch_hash = self.sent.1;
                fingerprint.newest_xid = fingerprint.newest_xid.max(parse_number(xid));
                self.fingerprint = Some(*fingerprint);
            }
            _ => {}
        }
        false
    }

    pub fn finish_step(&mut self, has_failed: bool) {
        let (phase, fingerprint) = (self.phase.take(), self.fingerprint.filter(|_| !has_failed));
        self.phase = phase.zip(fingerprint).map(|((phase, token), fingerprint)| {
            let next = match phase {
                LoadPhase::ReadingRows(builder) => {
                    let snapshot = Box::new(CatalogSnapshot {
                        catalog: builder.build(),
                        fingerprint,
                    });
                    match snapshot.catalog.watched_relations.is_empty() {
                        true => LoadPhase::Done(snapshot),
                        false => LoadPhase::NeedsColumns(snapshot),
                    }
                }
                LoadPhase::ReadingColumns(snapshot) => LoadPhase::Done(snapshot),
                other => other,
            };
            (next, token)
        });
    }
}

impl Session {
    pub(crate) fn send_fingerprint_query(&mut self, now: Timestamp) {
        self.write_catalog_queries(false, self.status != TransactionStatus::Idle, now);
    }

    /// `token` is dropped when the load ends.
    pub(crate) fn start_catalog_load(&mut self, token: Arc<()>, now: Timestamp) {
        let builder = CatalogBuilder::new(self.parameter("server_encoding") == Some("UTF8"));
        self.internal.catalog_load.phase = Some((LoadPhase::ReadingRows(Box::new(builder)), token));
        self.write_catalog_queries(true, self.status != TransactionStatus::Idle, now);
    }

    /// Sends the second query of a load. Returns false if none is needed.
    pub(crate) fn continue_catalog_load(&mut self, now: Timestamp) -> bool {
        let phase = &mut self.internal.catalog_load.phase;
        let Some((LoadPhase::NeedsColumns(snapshot), token)) =
            phase.take_if(|(phase, _)| matches!(phase, LoadPhase::NeedsColumns(_)))
        else {
            return false;
        };
        *phase = Some((LoadPhase::ReadingColumns(snapshot), token));
        self.send_fingerprint_query(now);
        true
    }

    pub(crate) fn abandon_catalog_load(&mut self) {
        self.internal.catalog_load.phase = None;
    }

    pub(crate) fn is_reading_catalog(&self) -> bool {
        self.internal.catalog_load.phase.is_some()
            || self
                .internal
                .steps
                .iter()
                .any(|step| matches!(step, Step::Fingerprint | Step::Catalog))
    }

    /// Whether the server has returned the fingerprint, and is working on the catalog query.
    pub(crate) fn is_receiving_catalog(&self) -> bool {
        self.internal.steps.front() == Some(&Step::Catalog)
    }

    /// The results of the queries that have completed.
    pub(crate) fn take_catalog_results(
        &mut self,
    ) -> (Option<Fingerprint>, Option<CatalogSnapshot>) {
        if !self.internal.are_all_guarded() {
            return (None, None);
        }
        let load = &mut self.internal.catalog_load;
        let snapshot = match load
            .phase
            .take_if(|(phase, _)| matches!(phase, LoadPhase::Done(_)))
        {
            Some((LoadPhase::Done(snapshot), _)) => Some(*snapshot),
            _ => None,
        };
        (load.fingerprint.take(), snapshot)
    }

    /// Runs `text` in a transaction that the caller ends. It stays prepared, as planning it takes
    /// several times as long as running it.
    pub(super) fn write_fingerprint_statement(&mut self, kind: FingerprintStatement, text: &str) {
        let name = self.cache.name(FIRST_STATEMENT_ID + kind as u32);
        let hash = foldhash::quality::FixedState::default().hash_one(text);
        let is_prepared = self.internal.prepared_fingerprints[kind as usize].replace(hash)
            == Some(hash)
            && !self.borrower.flags.contains(Flags::PREPARES);
        let buffer = &mut self.write_buffer;
        // It comes first, so that no failure below leaves an earlier text under the name.
        if !is_prepared {
            buffer.close_statement(&name);
        }
        for command in [sql::USE_READ_COMMITTED, sql::DISABLE_JIT_AND_TIMEOUT] {
            buffer.run_unnamed(command.as_bytes());
        }
        if !is_prepared {
            buffer.parse(&name, text.as_bytes(), &[]);
        }
        buffer.run_prepared(&name);
    }

    /// With `is_in_transaction`, the queries run in a savepoint that is then rolled back.
    pub(super) fn write_catalog_queries(
        &mut self,
        reads_catalog: bool,
        is_in_transaction: bool,
        now: Timestamp,
    ) {
        let (watched, is_complete) = match (&self.internal.catalog_load.phase, self.catalog()) {
            (Some((LoadPhase::ReadingColumns(snapshot), _)), _) => {
                (&*snapshot.catalog.watched_relations, false)
            }
            (None, Some(catalog)) => (&*catalog.watched_relations, true),
            _ => (&[][..], true),
        };
        let watch_hash = foldhash::quality::FixedState::default().hash_one(watched);
        let version = self.server_version();
        let query =
            sql::build_fingerprint_query(self.login.role_oid, watched, is_complete, version);
        self.internal.catalog_load.sent = (now, watch_hash);
        self.catalog_link.fingerprint_sent_at = now;
        if self.login.mode == Mode::Direct && !(reads_catalog || is_in_transaction) {
            self.write_fingerprint_statement(FingerprintStatement::Query, &query);
            self.write_buffer.sync();
            return self.internal.steps.push_back(Step::Fingerprint);
        }
        let opening = if is_in_transaction {
            "SAVEPOINT rpool"
        } else {
            "SET TRANSACTION ISOLATION LEVEL READ COMMITTED"
        };
        let mut text =
            format!("{opening}; SET LOCAL jit = off; SET LOCAL statement_timeout = 0; {query}");
        if reads_catalog {
            // Printing a view's or a policy's definition locks its table, which a migration may hold.
            let encoding = if self.parameter("server_encoding") == Some("SQL_ASCII") {
                "SQL_ASCII"
            } else {
                "UTF8"
            };
            text += &format!(
                "; SET LOCAL lock_timeout = 200; SET LOCAL client_encoding = '{encoding}'; {}",
                CatalogBuilder::get_query(version)
            );
        }
        self.write_step(Step::Fingerprint, text.as_bytes());
        if is_in_transaction {
            self.write_step(Step::Ping, b"ROLLBACK TO rpool; RELEASE rpool");
        }
    }
}
