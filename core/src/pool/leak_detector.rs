//! The current borrowers of a pool, for leak warnings and the timeout error's message.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::connector::Connector;
use super::shared::SharedPool;
use super::state::RequestId;
use crate::io::clock::Timestamp;
use crate::io::log::escape_control_characters;

const MAX_LISTED_BORROWERS: usize = 3;

/// The line of the application that borrowed a resource.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CallSite {
    pub file: Arc<str>,
    pub line: u32,
}

#[derive(Clone, Debug, Default)]
pub struct BorrowerInfo {
    pub call_site: Option<CallSite>,
    /// Set if the borrower is another process.
    pub pid: Option<i32>,
}

impl fmt::Display for BorrowerInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.call_site {
            Some(site) => write!(f, "{}:{}", escape_control_characters(&site.file), site.line)?,
            None => f.write_str("an unknown call site")?,
        }
        self.pid
            .map_or(Ok(()), |pid| write!(f, " in process {pid}"))
    }
}

struct Entry {
    borrower: BorrowerInfo,
    since: Timestamp,
    is_reported: bool,
}

#[derive(Default)]
pub(super) struct LeakDetector(foldhash::HashMap<RequestId, Entry>);

impl LeakDetector {
    pub fn insert(&mut self, id: RequestId, borrower: BorrowerInfo, now: Timestamp) {
        self.0.insert(
            id,
            Entry {
                borrower,
                since: now,
                is_reported: false,
            },
        );
    }

    /// Returns how long the resource was held.
    pub fn remove(&mut self, id: RequestId, now: Timestamp) -> Option<Duration> {
        self.0.remove(&id).map(|entry| now - entry.since)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn contains_pid(&self, pid: i32) -> bool {
        self.0.values().any(|entry| entry.borrower.pid == Some(pid))
    }

    /// Returns one warning for each resource that has been held for `threshold`.
    pub fn take_new_leaks(
        &mut self,
        noun: &str,
        threshold: Duration,
        now: Timestamp,
    ) -> Vec<String> {
        self.0
            .values_mut()
            .filter(|entry| !entry.is_reported && now - entry.since >= threshold)
            .map(|entry| {
                entry.is_reported = true;
                format!(
                    "possible leak: the {noun} borrowed at {} has been held for {:.1} s, longer \
                     than leak_warning",
                    entry.borrower,
                    (now - entry.since).as_secs_f64()
                )
            })
            .collect()
    }

    pub fn describe_oldest(&self, now: Timestamp) -> Vec<String> {
        let mut entries: Vec<_> = self.0.values().collect();
        entries.sort_by_key(|entry| entry.since);
        entries
            .iter()
            .take(MAX_LISTED_BORROWERS)
            .map(|entry| {
                format!(
                    "{} for {:.1} s",
                    entry.borrower,
                    (now - entry.since).as_secs_f64()
                )
            })
            .collect()
    }
}

/// Applies a pool's `leak_warning` to a resource that another process's pool owns, until dropped.
pub struct LeakGuard<C: Connector> {
    pool: Arc<SharedPool<C>>,
    id: RequestId,
}

impl<C: Connector> LeakGuard<C> {
    /// Returns `None` if `leak_warning` is off.
    pub fn new(pool: &Arc<SharedPool<C>>, borrower: &BorrowerInfo) -> Option<Self> {
        pool.spec.leak_warning?;
        let id = pool.transition(|inner, now| {
            let id = inner.state.next_request_id(now);
            inner.leak_detector.insert(id, borrower.clone(), now);
            id
        });
        Some(Self {
            pool: Arc::clone(pool),
            id,
        })
    }
}

impl<C: Connector> Drop for LeakGuard<C> {
    fn drop(&mut self) {
        if self.pool.generation.is_current() {
            self.pool
                .transition(|inner, now| inner.leak_detector.remove(self.id, now));
        }
    }
}
