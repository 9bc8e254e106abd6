//! Taking a resource back from a borrower that is not using it, while other borrowers wait.
//!
//! Between operations the borrower leaves its lease in a [`RevocableSlot`]. The pool marks the lease
//! as requested and wakes the borrower's process, where another thread releases it.

#[cfg(test)]
mod tests;

use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::time::Duration;

use super::connector::Connector;
use super::lease_status::{Activity, LeaseStatus};
use super::shared::{Inner, SharedPool};
use super::state::RequestId;
use crate::io::clock::Timestamp;
use crate::io::{lock, wait};

/// A shorter pause is part of a burst of operations, which should stay on one resource.
const MIN_IDLE_TIME: Duration = Duration::from_millis(1);
const SCAN_INTERVAL: Duration = Duration::from_micros(500);
/// Each release scans too, so while there are releases the timer need not wake the thread as often.
const BUSY_SCAN_INTERVAL: Duration = Duration::from_millis(4);
/// After this long a requested lease no longer counts as returning, as its process may be stopped.
const RESPONSE_TIME: Duration = Duration::from_millis(20);

/// How the pool observes a revocable lease, and asks for it.
#[derive(Clone)]
pub struct Holder {
    pub status: Arc<LeaseStatus>,
    /// Makes the borrower's process call [`RevocableSlot::revoke`].
    pub waker: Waker,
}

#[derive(Default)]
pub(super) struct Holders {
    pub by_id: foldhash::HashMap<RequestId, Holder>,
    pub has_task: bool,
    last_scan: Timestamp,
}

impl Holders {
    /// Requests the longest idle leases, until `demand` are returning. Returns the wakers to call.
    fn request_idle(&self, demand: usize, now: Timestamp) -> Vec<Waker> {
        let (mut idle, mut returning_count) = (Vec::new(), 0);
        for holder in self.by_id.values() {
            match holder.status.get() {
                activity @ (Activity::Idle(since) | Activity::PinnedUntil(_, since))
                    if now - since >= MIN_IDLE_TIME =>
                {
                    idle.push((since, activity, holder))
                }
                Activity::Requested(since) if now - since < RESPONSE_TIME => returning_count += 1,
                _ => {}
            }
        }
        idle.sort_unstable_by_key(|&(since, ..)| since);
        idle.into_iter()
            .filter(|&(_, activity, holder)| {
                holder.status.replace(activity, Activity::Requested(now))
            })
            .take(demand.saturating_sub(returning_count))
            .map(|(.., holder)| holder.waker.clone())
            .collect()
    }

    pub fn count_by(&self, predicate: impl Fn(Activity) -> bool) -> usize {
        self.by_id
            .values()
            .filter(|holder| predicate(holder.status.get()))
            .count()
    }

    /// The number of leases that each of `reasons` pins.
    pub fn count_pinned(
        &self,
        reasons: &[&'static str],
    ) -> impl Iterator<Item = (&'static str, usize)> {
        let now = Timestamp::now();
        let count = move |index| self.count_by(|activity| activity.get_pin(now) == Some(index));
        (0..)
            .zip(reasons)
            .map(move |(index, &reason)| (reason, count(index)))
    }
}

impl<C: Connector> Inner<C> {
    /// Requests idle leases for the waiters, unless that was just done. Returns the wakers to call.
    pub(super) fn scan_holders(&mut self, now: Timestamp) -> Vec<Waker> {
        if !self.holders.has_task || now - self.holders.last_scan < SCAN_INTERVAL {
            return Vec::new();
        }
        self.holders.last_scan = now;
        self.holders.request_idle(self.state.count_demand(now), now)
    }
}

impl<C: Connector> SharedPool<C> {
    /// Runs for as long as there are both waiters and revocable leases.
    pub(super) async fn run_revocations(self: Arc<Self>) {
        let mut previous_scan = None;
        loop {
            let scan = self.transition(|inner, now| {
                inner.holders.has_task =
                    inner.state.has_demand() && !inner.holders.by_id.is_empty();
                let has_releases =
                    previous_scan.is_some_and(|time| time != inner.holders.last_scan);
                let wakers = inner.scan_holders(now);
                previous_scan = Some(inner.holders.last_scan);
                inner.holders.has_task.then_some((wakers, has_releases))
            });
            let Some((wakers, has_releases)) = scan else {
                return;
            };
            wakers.into_iter().for_each(Waker::wake);
            wait::sleep(if has_releases {
                BUSY_SCAN_INTERVAL
            } else {
                SCAN_INTERVAL
            })
            .await;
        }
    }
}

/// `L` is a lease, and `R` what its borrower needs to continue without it.
pub enum Possession<L, R> {
    Held(L),
    Revoked(R),
}

/// Holds a lease while its borrower is not using it.
pub struct RevocableSlot<L, R> {
    pub status: Arc<LeaseStatus>,
    content: Mutex<Option<Possession<L, R>>>,
}

impl<L, R> RevocableSlot<L, R> {
    pub fn new(status: Arc<LeaseStatus>) -> Self {
        Self {
            status,
            content: Mutex::new(None),
        }
    }

    /// `activity` is `Idle` or `PinnedUntil`.
    pub fn offer(&self, lease: L, activity: Activity) {
        let mut content = lock(&self.content);
        *content = Some(Possession::Held(lease));
        self.status.set(activity);
    }

    /// Ends an offer, and any request that has not been served yet.
    pub fn take_back(&self) -> Possession<L, R> {
        let content = lock(&self.content).take().expect("a lease was offered");
        // After a revocation, the status can describe another lease.
        if let Possession::Held(_) = content {
            self.status.set(Activity::Busy);
        }
        content
    }

    /// Reads the offered lease or its replacement.
    pub fn inspect<T>(&self, read: impl FnOnce(&Possession<L, R>) -> T) -> T {
        read(lock(&self.content).as_ref().expect("a lease was offered"))
    }

    /// Returns the lease for the caller to release, if the pool has requested it. `detach` returns its
    /// replacement, or the activity that prevents the revocation.
    pub fn revoke(&self, detach: impl FnOnce(&mut L) -> Result<R, Activity>) -> Option<L> {
        let mut content = lock(&self.content);
        let (Some(Possession::Held(lease)), Activity::Requested(_)) =
            (&mut *content, self.status.get())
        else {
            return None;
        };
        let replacement = detach(lease)
            .inspect_err(|&activity| self.status.set(activity))
            .ok()?;
        match content.replace(Possession::Revoked(replacement)) {
            Some(Possession::Held(lease)) => Some(lease),
            _ => None,
        }
    }
}
