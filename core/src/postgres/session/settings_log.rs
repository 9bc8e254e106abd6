//! A borrower's changes to settings, in order, with transaction and savepoint semantics.
//!
//! The log gives the statement cache its key, and lets the borrower move to another connection.

use std::hash::{Hash, Hasher};

use serde::{Deserialize, Serialize};
use siphasher::sip::SipHasher13;

use crate::postgres::analysis::SettingChange;
use crate::postgres::protocol::Params;
use crate::postgres::request::{Query, Request};
use crate::postgres::sql::Sql;

/// Past this many committed entries, the log can no longer be replayed.
const MAX_COMMITTED_ENTRIES: usize = 256;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct LoggedChange {
    /// Lowercase.
    pub name: Vec<u8>,
    /// A keyed hash of the name and the value.
    pub hash: u64,
    pub is_local: bool,
    pub affects_parsing: bool,
}

impl LoggedChange {
    /// Whether later statements can depend on it, for their privileges or their text.
    fn is_prerequisite(&self) -> bool {
        matches!(
            &*self.name,
            b"role"
                | b"session_authorization"
                | b"client_encoding"
                | b"standard_conforming_strings"
        )
    }

    fn replaces(&self, earlier: &Self) -> bool {
        match &*self.name {
            // These change only some of a value's parts.
            b"datestyle" | b"characteristics" => self.hash == earlier.hash,
            SettingChange::ALL => !earlier.is_prerequisite(),
            name => name == earlier.name,
        }
    }
}

#[derive(Clone, Serialize, Deserialize)]
struct Entry {
    sql: Vec<u8>,
    params: Params,
    changes: Vec<LoggedChange>,
    savepoint_name: Option<Vec<u8>>,
    /// The log's hash up to and including this entry.
    hash: u64,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct SettingsLog {
    entries: Vec<Entry>,
    committed_count: usize,
    /// The hash of the entries that were dropped on overflow.
    base_hash: u64,
    is_incomplete: bool,
}

fn extend_hash(hash: u64, changes: &[LoggedChange]) -> u64 {
    changes
        .iter()
        .filter(|change| change.affects_parsing)
        .fold(hash, |hash, change| {
            let mut hasher = SipHasher13::new();
            (hash, change.hash).hash(&mut hasher);
            hasher.finish()
        })
}

impl SettingsLog {
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// False if the borrower changed a setting in a way that the log does not record, such as
    /// inside a function.
    pub fn is_complete(&self) -> bool {
        !self.is_incomplete
    }

    /// Equal hashes imply equal values of the settings that affect parsing.
    pub(super) fn hash(&self) -> u64 {
        self.entries
            .last()
            .map_or(self.base_hash, |entry| entry.hash)
    }

    pub(super) fn mark_incomplete(&mut self) {
        self.is_incomplete = true;
    }

    fn iter_changes(entries: &[Entry]) -> impl Iterator<Item = &LoggedChange> {
        entries.iter().flat_map(|entry| &entry.changes)
    }

    pub(super) fn has_uncommitted_dialect_change(&self) -> bool {
        Self::iter_changes(self.entries.get(self.committed_count..).unwrap_or_default()).any(
            |change| {
                matches!(
                    &*change.name,
                    b"client_encoding" | b"standard_conforming_strings" | b"backslash_quote"
                )
            },
        )
    }

    /// Whether a committed entry sets `name`.
    pub(super) fn sets(&self, name: &[u8]) -> bool {
        Self::iter_changes(self.entries.get(..self.committed_count).unwrap_or_default())
            .any(|change| change.name == name)
    }

    /// If so, a table can be temporary although its statement does not say so.
    pub(super) fn mentions_temp_schema(&self) -> bool {
        let mentions =
            |text: &[u8]| memchr::memmem::find(&text.to_ascii_lowercase(), b"pg_temp").is_some();
        self.entries
            .iter()
            .any(|entry| mentions(&entry.sql) || mentions(&entry.params.encoded))
    }

    pub(super) fn is_full(&self) -> bool {
        self.entries.len() >= MAX_COMMITTED_ENTRIES
    }

    pub(super) fn push_changes(&mut self, sql: &[u8], params: &Params, changes: Vec<LoggedChange>) {
        let hash = extend_hash(self.hash(), &changes);
        self.entries.push(Entry {
            sql: sql.into(),
            params: params.clone(),
            changes,
            savepoint_name: None,
            hash,
        });
    }

    pub(super) fn push_savepoint(&mut self, sql: &[u8], name: &[u8]) {
        let (savepoint_name, hash) = (Some(name.into()), self.hash());
        self.entries.push(Entry {
            sql: sql.into(),
            params: Params::new(),
            changes: Vec::new(),
            savepoint_name,
            hash,
        });
    }

    pub(super) fn has_savepoint(&self, name: &[u8]) -> bool {
        self.entries
            .iter()
            .any(|entry| entry.savepoint_name.as_deref() == Some(name))
    }

    fn find_savepoint(&mut self, name: &[u8]) -> Option<usize> {
        let index = self
            .entries
            .iter()
            .rposition(|entry| entry.savepoint_name.as_deref() == Some(name));
        if index.is_none() {
            // The server found it, so its name was spelled differently. Any hash is now unreliable.
            self.is_incomplete = true;
        }
        index
    }

    pub(super) fn release_savepoint(&mut self, name: &[u8]) {
        if let Some(index) = self.find_savepoint(name) {
            self.entries
                .extract_if(index.., |entry| entry.savepoint_name.is_some())
                .for_each(drop);
        }
    }

    pub(super) fn roll_back_to(&mut self, name: &[u8]) {
        if let Some(index) = self.find_savepoint(name) {
            self.entries.truncate(index + 1);
        }
    }

    pub(super) fn roll_back(&mut self) {
        self.entries.truncate(self.committed_count);
    }

    pub(super) fn commit(&mut self) {
        if self.entries.len() == self.committed_count {
            return;
        }
        let mut has_local_prerequisite = false;
        for mut entry in self
            .entries
            .split_off(self.committed_count.min(self.entries.len()))
        {
            has_local_prerequisite |= entry
                .changes
                .iter()
                .any(|change| change.is_local && change.is_prerequisite());
            entry.changes.retain(|change| !change.is_local);
            // The replay would lack a role that the change may have needed.
            self.is_incomplete |= has_local_prerequisite
                && entry
                    .changes
                    .iter()
                    .any(|change| !change.name.contains(&b'.'));
            if !entry.changes.is_empty() {
                self.remove_replaced(&entry.changes);
                self.entries.push(entry);
            }
            if self.entries.len() > MAX_COMMITTED_ENTRIES {
                self.is_incomplete = true;
                self.base_hash = self.entries.drain(..).fold(self.base_hash, |hash, entry| {
                    extend_hash(hash, &entry.changes)
                });
            }
        }
        let mut hash = self.base_hash;
        for entry in &mut self.entries {
            hash = extend_hash(hash, &entry.changes);
            entry.hash = hash;
        }
        self.committed_count = self.entries.len();
    }

    /// Keeps a long borrow's log short, and its cache keys stable.
    fn remove_replaced(&mut self, changes: &[LoggedChange]) {
        // A statement with several changes can need a privilege before it changes the role.
        let mut has_later_entry = changes.len() > 1;
        // Its value is looked up in the search path.
        let needs_search_path = Self::iter_changes(&self.entries)
            .any(|change| change.name == b"default_text_search_config");
        for index in (0..self.entries.len()).rev() {
            let is_replaced = self.entries[index].changes.iter().all(|earlier| {
                !(has_later_entry
                    && (earlier.is_prerequisite()
                        || (needs_search_path && earlier.name == b"search_path")))
                    && changes.iter().any(|change| change.replaces(earlier))
            });
            if is_replaced {
                self.entries.remove(index);
            } else {
                has_later_entry = true;
            }
        }
    }

    /// A copy without the open transaction's entries.
    pub(super) fn to_committed(&self, has_hidden_changes: bool) -> Self {
        let mut log = Self {
            is_incomplete: self.is_incomplete || has_hidden_changes,
            ..self.clone()
        };
        log.roll_back();
        log
    }

    /// The requests that reproduce the log. `begin` precedes the open transaction's entries.
    pub(super) fn to_requests(&self, begin: Option<Sql>) -> impl Iterator<Item = Request> {
        let to_request = |entry: &Entry| match entry.params.is_empty() {
            true => Request::Script(Sql::trusted(&entry.sql)),
            false => Request::Query(Query::new(Sql::trusted(&entry.sql), entry.params.clone())),
        };
        let (committed, uncommitted) = self
            .entries
            .split_at(self.committed_count.min(self.entries.len()));
        committed
            .iter()
            .map(to_request)
            .chain(begin.map(Request::Begin))
            .chain(uncommitted.iter().map(to_request))
    }
}
