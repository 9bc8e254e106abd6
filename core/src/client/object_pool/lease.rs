//! A borrowed object, and the table in which a release finds it.

use std::sync::Arc;

use super::connector::{ObjectConnector, SharedObjectPool};
use super::process_bound::ProcessBound;
use super::{Callback, ObjectTypes, Outcome};
use crate::io::clock::Timestamp;
use crate::io::fork::Generation;
use crate::io::log::Level;
use crate::io::wait;
use crate::pool::{AcquireRequest, CallSite, CloseReason, Pooled, ReleaseReport};

struct LeaseParts<T: ObjectTypes> {
    pool: Arc<SharedObjectPool<T>>,
    request: AcquireRequest<ObjectConnector<T>>,
    pooled: Box<Pooled<ObjectConnector<T>>>,
}

/// Dropping it retires the object, whose state is then unknown. In a forked child it is inert.
pub struct ObjectLease<T: ObjectTypes> {
    parts: ProcessBound<LeaseParts<T>>,
    report: ReleaseReport,
}

impl<T: ObjectTypes> ObjectLease<T> {
    pub(super) fn new(
        pool: &Arc<SharedObjectPool<T>>,
        request: AcquireRequest<ObjectConnector<T>>,
        pooled: Box<Pooled<ObjectConnector<T>>>,
    ) -> Self {
        Self {
            parts: ProcessBound::new(LeaseParts {
                pool: Arc::clone(pool),
                request,
                pooled,
            }),
            report: ReleaseReport {
                close_reason: Some(CloseReason::Cancelled),
                ..ReleaseReport::default()
            },
        }
    }

    fn object(&self) -> Option<&T::Object> {
        self.parts.get().map(|parts| &parts.pooled.resource.object)
    }

    /// Whether the object was created at or after `time`, and has never been borrowed.
    pub(super) fn is_unused_since(&self, time: Timestamp) -> bool {
        let parts = self.parts.get();
        parts.is_some_and(|parts| parts.pooled.resource.unused_since >= Some(time))
    }

    /// Calls `callback` with the object. The timeout applies only if its future is pending.
    pub(super) async fn run(&mut self, callback: &impl Callback<T>) -> Outcome<T::Exception> {
        let Some(LeaseParts { pool, pooled, .. }) = self.parts.get() else {
            return Outcome::Reusable;
        };
        let timeout = pool.connector.config.callback_timeout();
        let outcome = wait::timeout(timeout, callback.call(&pooled.resource.object)).await;
        outcome.unwrap_or_else(|| {
            let seconds = timeout.as_secs_f64();
            Outcome::Failed(format!("it did not return within {seconds:.3} s"))
        })
    }

    /// Returns false in a forked child.
    pub(super) fn mark_borrowed(&mut self) -> bool {
        let Some(parts) = self.parts.get_mut() else {
            return false;
        };
        parts.pooled.resource.unused_since = None;
        parts.request.mark_borrowed(None);
        true
    }

    /// Retires the object, and returns the request, which is queued at its former position.
    pub(super) fn reject(mut self, cause: &str) -> Option<AcquireRequest<ObjectConnector<T>>> {
        let mut parts = self.parts.take()?;
        parts
            .pool
            .log(Level::Info, format!("check failed: {cause}"));
        parts.request.reject(parts.pooled, CloseReason::Lost);
        Some(parts.request)
    }

    /// Runs `reset`, and returns the object to the pool or retires it. Fails if interrupted.
    pub async fn release(mut self, reset: Option<&impl Callback<T>>) -> Result<(), T::Exception> {
        let outcome = match reset {
            Some(reset) => self.run(reset).await,
            None => Outcome::Reusable,
        };
        match outcome {
            Outcome::Reusable => {
                self.report.close_reason = None;
                self.report.was_reset = reset.is_some();
            }
            Outcome::Failed(cause) => {
                self.report.close_reason = Some(CloseReason::ResetFailed);
                if let Some(LeaseParts { pool, .. }) = self.parts.get() {
                    pool.log(Level::Warning, format!("reset failed: {cause}"));
                }
            }
            Outcome::Interrupted(exception) => return Err(exception),
        }
        Ok(())
    }

    pub(super) fn reclaim(mut self) {
        self.report.close_reason = Some(CloseReason::Discarded);
        self.report.was_reclaimed = true;
    }
}

impl<T: ObjectTypes> Drop for ObjectLease<T> {
    fn drop(&mut self) {
        if let Some(parts) = self.parts.take() {
            parts.request.release(parts.pooled, &self.report);
        }
    }
}

/// Identifies one borrow of one pool. It is never reused, in a forked child either.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LeaseId {
    number: u64,
    generation: Generation,
}

impl LeaseId {
    /// Whether an ancestor of this process borrowed the object.
    pub fn is_inherited(self) -> bool {
        !self.generation.is_current()
    }

    fn get_number(self) -> Option<u64> {
        (!self.is_inherited()).then_some(self.number)
    }
}

struct TableEntry<T: ObjectTypes> {
    lease: ObjectLease<T>,
    call_site: Option<CallSite>,
    /// The borrower has obtained a reference to the object itself.
    is_exposed: bool,
}

pub(super) struct LeaseTable<T: ObjectTypes> {
    entries: foldhash::HashMap<u64, TableEntry<T>>,
    /// The entries whose handle was dropped without a release.
    orphans: Vec<u64>,
    last_number: u64,
    generation: Generation,
}

impl<T: ObjectTypes> Default for LeaseTable<T> {
    fn default() -> Self {
        Self {
            entries: foldhash::HashMap::default(),
            orphans: Vec::new(),
            last_number: 0,
            generation: Generation::current(),
        }
    }
}

impl<T: ObjectTypes> LeaseTable<T> {
    fn build_id(&self, number: u64) -> LeaseId {
        let generation = self.generation;
        LeaseId { number, generation }
    }

    pub fn insert(&mut self, lease: ObjectLease<T>, call_site: Option<CallSite>) -> LeaseId {
        self.last_number += 1;
        let entry = TableEntry {
            lease,
            call_site,
            is_exposed: false,
        };
        self.entries.insert(self.last_number, entry);
        self.build_id(self.last_number)
    }

    pub fn expose_object(&mut self, id: LeaseId) -> Option<&T::Object> {
        let entry = self.entries.get_mut(&id.get_number()?)?;
        entry.is_exposed = true;
        entry.lease.object()
    }

    pub fn find(&self, predicate: impl Fn(&T::Object) -> bool) -> Option<LeaseId> {
        let entries = self.entries.iter();
        let matches = entries.filter(|(_, entry)| entry.lease.object().is_some_and(&predicate));
        let number = matches.map(|(&number, _)| number).min()?;
        Some(self.build_id(number))
    }

    pub fn remove(&mut self, id: LeaseId) -> Option<ObjectLease<T>> {
        Some(self.entries.remove(&id.get_number()?)?.lease)
    }

    pub fn mark_orphaned(&mut self, id: LeaseId) -> bool {
        let number = id
            .get_number()
            .filter(|number| self.entries.contains_key(number));
        self.orphans.extend(number);
        number.is_some()
    }

    pub fn remove_leaks(
        &mut self,
        is_referenced: impl Fn(&T::Object) -> bool,
    ) -> Vec<(ObjectLease<T>, Option<CallSite>)> {
        let mut leaks = Vec::new();
        self.orphans.retain(|number| {
            let is_in_use = self.entries.get(number).is_some_and(|entry| {
                entry.is_exposed && entry.lease.object().is_some_and(&is_referenced)
            });
            if !is_in_use && let Some(entry) = self.entries.remove(number) {
                leaks.push((entry.lease, entry.call_site));
            }
            is_in_use
        });
        leaks
    }
}
