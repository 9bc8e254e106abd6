//! The wait queue, resource assignment and expiry, as a state machine.
//!
//! It does no I/O and reads no clock. Its owner passes the time in, and performs the [`Action`]s
//! that each call produces after releasing its lock.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::ops::Bound;
use std::task::Waker;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::stats::{CloseReason, PoolGauges};
use crate::io::clock::Timestamp;

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub min_size: usize,
    pub max_size: usize,
    pub max_waiting: Option<usize>,
    pub idle_timeout: Duration,
    pub park_timeout: Duration,
}

/// Orders the wait queue by the time of arrival, and then identifies the lease.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(u64);

impl RequestId {
    /// Clear in the id of a nested request, which therefore precedes all others.
    const OUTERMOST_BIT: u64 = 1 << 63;

    fn is_nested(self) -> bool {
        self.0 & Self::OUTERMOST_BIT == 0
    }
}

/// A borrower whose lease was revoked precedes the new ones that have waited for less than this.
const CONTINUATION_ADVANTAGE: Duration = Duration::from_millis(100);
/// How long after a limit on the server has delayed an attempt to open, no waiter counts on one.
const SERVER_FULL_TIME: Duration = Duration::from_secs(2);

/// How long after a nested request one slot is kept for the next.
pub const NESTED_RESERVATION_TIME: Duration = Duration::from_secs(2);

/// Counts calls of [`PoolState::clear`]. A resource of an older epoch is not assigned again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Epoch(u64);

/// A bit set that the connector defines. A request is only assigned a resource whose tags it allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tags(pub u64);

impl Tags {
    pub const NONE: Self = Self(0);
    pub const ALL: Self = Self(u64::MAX);

    fn allows(self, tags: Self) -> bool {
        tags.0 & !self.0 == 0
    }
}

pub enum Action<R> {
    /// Complete it with [`PoolState::finish_open`] or [`PoolState::abort_open`].
    Open(Epoch),
    /// Complete it with [`PoolState::finish_close`].
    Close(R, CloseReason),
    Wake(Waker),
}

#[derive(Clone, Copy)]
struct ResourceMetadata {
    epoch: Epoch,
    expires_at: Timestamp,
    tags: Tags,
}

/// An idle or parked resource.
struct IdleEntry<R> {
    resource: R,
    metadata: ResourceMetadata,
    since: Timestamp,
}

struct Waiter {
    since: Timestamp,
    allowed_tags: Tags,
    /// The leases that its borrower cannot release while it waits.
    held_count: usize,
    waker: Option<Waker>,
}

/// `R` is the resource, and `E` the error of a failed attempt to open one.
pub struct PoolState<R, E> {
    limits: Limits,
    epoch: Epoch,
    keeps_idle: bool,
    /// Set by an eviction for another pool, which `min_size` would otherwise undo at once.
    is_fill_suspended: bool,
    /// No resource is opened, assigned or kept idle.
    is_paused: bool,
    last_request_id: u64,
    /// Assigned last in, first out, so that surplus resources reach `idle_timeout`.
    idle: VecDeque<IdleEntry<R>>,
    waiters: BTreeMap<RequestId, Waiter>,
    /// The results that served waiters have not polled yet.
    results: foldhash::HashMap<RequestId, Result<R, E>>,
    leases: foldhash::HashMap<RequestId, ResourceMetadata>,
    parked: HashMap<String, IdleEntry<R>>,
    /// Slots that the resources of another process occupy.
    reserved: usize,
    /// Until then, the last slot serves only nested requests.
    reserves_for_nested_until: Timestamp,
    server_full_until: Timestamp,
    opening: usize,
    closing: usize,
    /// Another pool needs the server slot of the next released resource.
    evicts_next_released: bool,
    actions: Vec<Action<R>>,
}

impl<R, E> PoolState<R, E> {
    pub fn new(limits: Limits) -> Self {
        Self {
            limits,
            epoch: Epoch::default(),
            keeps_idle: false,
            is_fill_suspended: false,
            is_paused: false,
            last_request_id: 0,
            idle: VecDeque::new(),
            waiters: BTreeMap::new(),
            results: foldhash::HashMap::default(),
            leases: foldhash::HashMap::default(),
            parked: HashMap::new(),
            reserved: 0,
            reserves_for_nested_until: Timestamp::default(),
            server_full_until: Timestamp::default(),
            opening: 0,
            closing: 0,
            evicts_next_released: false,
            actions: Vec::new(),
        }
    }

    pub fn take_actions(&mut self) -> Vec<Action<R>> {
        std::mem::take(&mut self.actions)
    }

    pub fn gauges(&self) -> PoolGauges {
        PoolGauges {
            idle: self.idle.len(),
            borrowed: self.leases.len(),
            parked: self.parked.len(),
            waiting: self.waiters.len(),
            opening: self.opening,
            closing: self.closing,
        }
    }

    /// The ids are even, so that those of continuations, which are odd, differ from them.
    pub fn next_request_id(&mut self, now: Timestamp) -> RequestId {
        self.last_request_id =
            (self.last_request_id + 2).max((now + CONTINUATION_ADVANTAGE).0 & !1);
        RequestId(self.last_request_id | RequestId::OUTERMOST_BIT)
    }

    /// Queues a borrower that was admitted earlier, so that `max_waiting` does not apply.
    pub fn enqueue_continuation(&mut self, allowed_tags: Tags, now: Timestamp) -> RequestId {
        let id =
            RequestId((self.next_request_id(now).0 - CONTINUATION_ADVANTAGE.as_nanos() as u64) | 1);
        self.insert_waiter(id, allowed_tags, 0, now);
        id
    }

    /// Whether a leased resource is needed elsewhere.
    pub fn has_demand(&self) -> bool {
        !self.waiters.is_empty() || self.is_paused || self.evicts_next_released
    }

    pub fn mark_server_full(&mut self, now: Timestamp) {
        self.server_full_until = now + SERVER_FULL_TIME;
    }

    /// The number of leases that should be revoked.
    pub fn count_demand(&self, now: Timestamp) -> usize {
        let expected_count = if now < self.server_full_until {
            0
        } else {
            self.opening + self.closing
        };
        match self.is_paused {
            true => usize::MAX,
            false => {
                self.waiters.len().saturating_sub(expected_count)
                    + usize::from(self.evicts_next_released)
            }
        }
    }

    /// Returns `None` if `max_waiting` requests are already waiting for a slot.
    pub fn enqueue_waiter(&mut self, allowed_tags: Tags, now: Timestamp) -> Option<RequestId> {
        let gauges = self.gauges();
        let available = self.limits.max_size - gauges.borrowed - gauges.parked;
        let max_waiting = self.limits.max_waiting;
        if max_waiting.is_some_and(|limit| gauges.waiting >= limit.saturating_add(available)) {
            return None;
        }
        let id = self.next_request_id(now);
        self.insert_waiter(id, allowed_tags, 0, now);
        Some(id)
    }

    /// Queues a borrower that has `held_count` leases ahead of those that have none.
    pub fn enqueue_nested_waiter(
        &mut self,
        allowed_tags: Tags,
        held_count: usize,
        now: Timestamp,
    ) -> RequestId {
        if self.limits.max_size > 1 {
            self.reserves_for_nested_until = now + NESTED_RESERVATION_TIME;
        }
        let id = RequestId(self.next_request_id(now).0 & !RequestId::OUTERMOST_BIT);
        self.insert_waiter(id, allowed_tags, held_count, now);
        id
    }

    /// Whether every slot is held by a waiter.
    pub fn is_deadlocked(&self) -> bool {
        let nested = self.waiters.iter().take_while(|(id, _)| id.is_nested());
        nested.fold(0_usize, |sum, (_, waiter)| {
            sum.saturating_add(waiter.held_count)
        }) >= self.limits.max_size
    }

    /// False if the request would take the slot that is reserved for nested requests.
    fn may_assign(&self, id: RequestId, now: Timestamp) -> bool {
        if now >= self.reserves_for_nested_until || id.is_nested() {
            return true;
        }
        let outermost_count = self.leases.keys().filter(|id| !id.is_nested()).count();
        outermost_count + self.parked.len() + 1 < self.limits.max_size
    }

    fn insert_waiter(
        &mut self,
        id: RequestId,
        allowed_tags: Tags,
        held_count: usize,
        now: Timestamp,
    ) {
        let waiter = Waiter {
            since: now,
            allowed_tags,
            held_count,
            waker: None,
        };
        self.waiters.insert(id, waiter);
        self.dispatch_waiters(now);
    }

    /// Returns the request's resource or connect error. While there is neither, stores `waker`.
    pub fn poll_waiter(&mut self, id: RequestId, waker: &Waker) -> Option<Result<R, E>> {
        if let Some(waiter) = self.waiters.get_mut(&id) {
            waiter.waker = Some(waker.clone());
        }
        self.results.remove(&id)
    }

    /// Removes a request. A resource that it was assigned and has not polled is released.
    pub fn cancel_waiter(&mut self, id: RequestId, now: Timestamp) {
        self.waiters.remove(&id);
        if let Some(Ok(resource)) = self.results.remove(&id) {
            self.release(id, resource, Ok(self.leases[&id].tags), now);
        }
    }

    /// Ends a lease. `outcome` is the tags of a reusable resource, or the reason to close it.
    pub fn release(
        &mut self,
        id: RequestId,
        resource: R,
        outcome: Result<Tags, CloseReason>,
        now: Timestamp,
    ) {
        let metadata = self
            .leases
            .remove(&id)
            .expect("a released resource has a lease");
        match (outcome, std::mem::take(&mut self.evicts_next_released)) {
            (Err(reason), _) => self.close(resource, reason),
            (Ok(_), true) => self.close(resource, CloseReason::Evicted),
            (Ok(tags), false) => self.idle.push_back(IdleEntry {
                resource,
                metadata: ResourceMetadata { tags, ..metadata },
                since: now,
            }),
        }
        self.dispatch_waiters(now);
    }

    /// Closes a resource that failed validation. The request keeps its position in the queue.
    pub fn reject(
        &mut self,
        id: RequestId,
        resource: R,
        reason: CloseReason,
        allowed_tags: Tags,
        now: Timestamp,
    ) {
        self.leases.remove(&id);
        self.close(resource, reason);
        self.insert_waiter(id, allowed_tags, 0, now);
    }

    pub fn park(&mut self, id: RequestId, resource: R, token: String, now: Timestamp) {
        let metadata = self
            .leases
            .remove(&id)
            .expect("a parked resource has a lease");
        self.parked.insert(
            token,
            IdleEntry {
                resource,
                metadata,
                since: now,
            },
        );
    }

    pub fn resume(&mut self, token: &str, now: Timestamp) -> Option<(RequestId, R)> {
        let parked = self.parked.remove(token)?;
        if now - parked.since >= self.limits.park_timeout {
            self.close(parked.resource, CloseReason::ParkTimeout);
            return None;
        }
        let id = self.next_request_id(now);
        self.leases.insert(id, parked.metadata);
        Some((id, parked.resource))
    }

    pub fn finish_open(&mut self, resource: R, epoch: Epoch, lifetime: Duration, now: Timestamp) {
        self.opening -= 1;
        let metadata = ResourceMetadata {
            epoch,
            expires_at: now + lifetime,
            tags: Tags::NONE,
        };
        // It is used once even if its lifetime is zero, or the pool would reconnect indefinitely.
        match self
            .waiters
            .first_key_value()
            .filter(|&(&id, _)| epoch == self.epoch && !self.is_paused && self.may_assign(id, now))
        {
            Some((&id, _)) => self.assign(id, resource, metadata),
            None => self.idle.push_back(IdleEntry {
                resource,
                metadata,
                since: now,
            }),
        }
        self.dispatch_waiters(now);
    }

    /// Ends an attempt to open that failed or is no longer needed. The first waiter gets `error`.
    pub fn abort_open(&mut self, error: Option<E>, now: Timestamp) {
        self.opening -= 1;
        if let Some((error, (&id, _))) = error.zip(self.waiters.first_key_value()) {
            self.complete_waiter(id, Err(error));
        }
        self.dispatch_waiters(now);
    }

    /// The first waiter's wait time, or `None` if there are more attempts to open than waiters.
    pub fn open_wait_time(&self, now: Timestamp) -> Option<Duration> {
        let (_, first) = self.waiters.first_key_value()?;
        (self.waiters.len() >= self.opening && !self.is_paused).then(|| now - first.since)
    }

    pub fn finish_close(&mut self, now: Timestamp) {
        self.closing -= 1;
        self.dispatch_waiters(now);
    }

    /// Applies `park_timeout`, `max_lifetime` and `idle_timeout`.
    pub fn close_expired(&mut self, now: Timestamp) {
        self.expire_parked(now);
        if !self.waiters.is_empty() {
            // The reservation for nested requests may have expired.
            self.dispatch_waiters(now);
        }
        let (idle_timeout, gauges) = (self.limits.idle_timeout, self.gauges());
        let mut surplus = (gauges.size() - gauges.closing).saturating_sub(self.limits.min_size);
        self.close_entries_if(|idle| {
            let is_unused = surplus > 0 && now - idle.since >= idle_timeout;
            let expired = (now >= idle.metadata.expires_at).then_some(CloseReason::MaxLifetime);
            let reason = expired.or(is_unused.then_some(CloseReason::IdleTimeout));
            surplus = surplus.saturating_sub(reason.is_some().into());
            reason
        });
    }

    pub fn fill_to_min_size(&mut self) {
        while self.keeps_idle
            && !self.is_fill_suspended
            && self.gauges().size() - self.closing < self.limits.min_size
            && self.try_open()
        {}
    }

    /// Closes the parked resources whose `park_timeout` has expired at `time`.
    pub fn expire_parked(&mut self, time: Timestamp) {
        let timeout = self.limits.park_timeout;
        let expired: Vec<_> = self
            .parked
            .extract_if(|_, parked| time >= parked.since + timeout)
            .collect();
        for (_, parked) in expired {
            self.close(parked.resource, CloseReason::ParkTimeout);
        }
    }

    /// Closes each idle resource, oldest first, for which `find_close_reason` returns a reason.
    pub fn close_idle_if(
        &mut self,
        mut find_close_reason: impl FnMut(&mut R) -> Option<CloseReason>,
    ) {
        self.close_entries_if(|idle| find_close_reason(&mut idle.resource));
    }

    fn close_entries_if(
        &mut self,
        mut find_close_reason: impl FnMut(&mut IdleEntry<R>) -> Option<CloseReason>,
    ) {
        for mut idle in std::mem::take(&mut self.idle) {
            match find_close_reason(&mut idle) {
                Some(reason) => self.close(idle.resource, reason),
                None => self.idle.push_back(idle),
            }
        }
    }

    /// Closes the resource that has been idle longest. Returns false if none is idle.
    pub fn evict_oldest_idle(&mut self) -> bool {
        let oldest = self.idle.pop_front();
        oldest
            .map(|idle| self.close(idle.resource, CloseReason::Evicted))
            .is_some()
    }

    /// The idle resources, each with the time of its release.
    pub fn iter_idle(&self) -> impl Iterator<Item = (&R, Timestamp)> {
        self.idle.iter().map(|idle| (&idle.resource, idle.since))
    }

    /// Closes the oldest idle resource that `predicate` selects, and suspends `min_size` until
    /// [`Self::resume_fill`]. Returns false if it selects none.
    pub fn evict_for_other_pool(&mut self, predicate: impl Fn(&R, Timestamp) -> bool) -> bool {
        let index = self
            .iter_idle()
            .position(|(resource, since)| predicate(resource, since));
        let Some(idle) = index.and_then(|index| self.idle.remove(index)) else {
            return false;
        };
        self.is_fill_suspended = true;
        self.close(idle.resource, CloseReason::Evicted);
        true
    }

    pub fn resume_fill(&mut self) {
        self.is_fill_suspended = false;
    }

    pub fn count_used_slots(&self) -> usize {
        self.gauges().size() + self.reserved
    }

    pub fn set_reserved(&mut self, count: usize, now: Timestamp) {
        self.reserved = count;
        self.dispatch_waiters(now);
    }

    pub fn is_paused(&self) -> bool {
        self.is_paused
    }

    pub fn set_paused(&mut self, is_paused: bool, now: Timestamp) {
        self.is_paused = is_paused;
        self.dispatch_waiters(now);
    }

    pub fn evict_next_released(&mut self) {
        self.evicts_next_released = true;
    }

    /// Closes the idle resources now, and all others when they are released.
    pub fn clear(&mut self) {
        self.epoch.0 += 1;
        self.close_idle_if(|_| Some(CloseReason::Cleared));
    }

    /// Whether the leased resource was opened after the last `clear`.
    pub fn is_lease_current(&self, id: RequestId) -> bool {
        self.leases
            .get(&id)
            .is_some_and(|lease| lease.epoch == self.epoch)
    }

    pub fn keeps_idle(&self) -> bool {
        self.keeps_idle
    }

    pub fn set_keeps_idle(&mut self, keeps_idle: bool, now: Timestamp) {
        self.keeps_idle = keeps_idle;
        self.dispatch_waiters(now);
    }

    /// Restores the invariant that no request waits while a resource is available or can be opened.
    fn dispatch_waiters(&mut self, now: Timestamp) {
        if self.is_paused {
            return self.close_idle_if(|_| Some(CloseReason::Cleared));
        }
        let (mut after, mut unmatched_count) = (Bound::Unbounded, 0);
        while !self.idle.is_empty()
            && let Some((&id, waiter)) = self.waiters.range((after, Bound::Unbounded)).next()
            && self.may_assign(id, now)
        {
            let allowed = waiter.allowed_tags;
            let index = self
                .idle
                .iter()
                .rposition(|idle| allowed.allows(idle.metadata.tags));
            if let Some(idle) = index.and_then(|index| self.idle.remove(index)) {
                match self.find_expiry(idle.metadata, now) {
                    Some(reason) => self.close(idle.resource, reason),
                    None => self.assign(id, idle.resource, idle.metadata),
                }
                continue;
            }
            // The waiter needs a new resource, which has no tags. Free a slot if there is none.
            (after, unmatched_count) = (Bound::Excluded(id), unmatched_count + 1);
            if unmatched_count > self.opening
                && !self.try_open()
                && unmatched_count > self.opening + self.closing
            {
                self.evict_oldest_idle();
            }
        }
        while let Some(idle) = self.idle.pop_back() {
            let eviction = (!self.keeps_idle).then_some(CloseReason::Evicted);
            let Some(reason) = self.find_expiry(idle.metadata, now).or(eviction) else {
                self.idle.push_back(idle);
                break;
            };
            self.close(idle.resource, reason);
        }
        while self.waiters.len() > self.opening
            && self
                .waiters
                .keys()
                .next()
                .is_some_and(|&id| self.may_assign(id, now))
            && self.try_open()
        {}
    }

    fn find_expiry(&self, metadata: ResourceMetadata, now: Timestamp) -> Option<CloseReason> {
        let cleared = (metadata.epoch != self.epoch).then_some(CloseReason::Cleared);
        cleared.or((now >= metadata.expires_at).then_some(CloseReason::MaxLifetime))
    }

    fn assign(&mut self, id: RequestId, resource: R, metadata: ResourceMetadata) {
        self.leases.insert(id, metadata);
        self.complete_waiter(id, Ok(resource));
    }

    fn complete_waiter(&mut self, id: RequestId, result: Result<R, E>) {
        let waker = self.waiters.remove(&id).and_then(|waiter| waiter.waker);
        self.results.insert(id, result);
        self.actions.extend(waker.map(Action::Wake));
    }

    fn try_open(&mut self) -> bool {
        let has_free_slot = !self.is_paused && self.count_used_slots() < self.limits.max_size;
        if has_free_slot {
            self.opening += 1;
            self.actions.push(Action::Open(self.epoch));
        }
        has_free_slot
    }

    fn close(&mut self, resource: R, reason: CloseReason) {
        self.closing += 1;
        self.actions.push(Action::Close(resource, reason));
    }
}
