//! One borrower's request, from the wait queue to the release.

use std::fmt::Write;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::connector::Connector;
use super::leak_detector::BorrowerInfo;
use super::lease_status::Activity;
use super::revocation::Holder;
use super::shared::{Inner, Pooled, SharedPool};
use super::state::{RequestId, Tags};
use super::stats::CloseReason;
use crate::io::clock::Timestamp;
use crate::io::log::{Level, escape_control_characters};
use crate::io::{fill_random, wait};

const DEADLOCK_CAUSE: &str =
    "deadlock: every connection is held by a worker that waits for another";

/// What places a request ahead of others.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Priority {
    /// The borrower had a resource before, and continues its work on the next.
    pub is_continuation: bool,
    /// The borrower's resources of this pool that cannot be revoked while it waits.
    pub held_count: usize,
    /// How long a deadlock must last, if the borrower may have passed those resources to another.
    pub deadlock_delay: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum AcquireError<E> {
    Connect(E),
    /// `borrow_timeout` expired, or `max_waiting` was exceeded.
    Timeout(String),
    /// The pool's process cannot serve: its background thread is not running, or it is out of
    /// descriptors.
    Executor(String),
}

/// Increments for [`Connector::COUNTERS`], by index.
pub type Counters = [u64; 8];

/// What happened to a resource during a lease.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct ReleaseReport {
    /// `None` returns the resource to the pool.
    pub close_reason: Option<CloseReason>,
    pub was_reset: bool,
    /// The borrower never released it.
    pub was_reclaimed: bool,
    pub was_revoked: bool,
    pub counters: Counters,
}

/// Dropping it while it is queued cancels it, so a borrower can stop waiting at any point.
pub struct AcquireRequest<C: Connector> {
    pool: Arc<SharedPool<C>>,
    id: RequestId,
    borrower: BorrowerInfo,
    allowed_tags: Tags,
    started: Timestamp,
    is_queued: bool,
    /// When it fails if the deadlock that it completed still exists.
    deadlock_deadline: Option<Timestamp>,
    /// False once counted, and for a borrower that was counted with an earlier resource or lease.
    is_uncounted: bool,
}

impl<C: Connector> AcquireRequest<C> {
    /// The pool must have been activated.
    pub fn enqueue(
        pool: &Arc<SharedPool<C>>,
        borrower: BorrowerInfo,
        allowed_tags: Tags,
    ) -> Result<Self, AcquireError<C::Error>> {
        Self::enqueue_with_priority(pool, borrower, allowed_tags, Priority::default())
    }

    pub fn enqueue_with_priority(
        pool: &Arc<SharedPool<C>>,
        borrower: BorrowerInfo,
        allowed_tags: Tags,
        priority: Priority,
    ) -> Result<Self, AcquireError<C::Error>> {
        let (id, started, is_deadlocked) = pool.transition(|inner, now| {
            let state = &mut inner.state;
            let id = match priority.held_count {
                0 if priority.is_continuation => {
                    Some(state.enqueue_continuation(allowed_tags, now))
                }
                0 => state.enqueue_waiter(allowed_tags, now),
                count => Some(state.enqueue_nested_waiter(allowed_tags, count, now)),
            };
            let is_deadlocked = priority.held_count > 0 && state.is_deadlocked();
            id.map(|id| (id, now, is_deadlocked)).ok_or_else(|| {
                let cause = format!(
                    "max_waiting={} exceeded",
                    pool.spec.limits.max_waiting.unwrap_or(0)
                );
                inner.build_timeout_error(pool, &borrower, &cause, now)
            })
        })?;
        let pool = Arc::clone(pool);
        Ok(Self {
            pool,
            id,
            borrower,
            allowed_tags,
            started,
            is_queued: true,
            deadlock_deadline: is_deadlocked.then(|| started + priority.deadlock_delay),
            is_uncounted: !priority.is_continuation,
        })
    }

    /// Returns `None` if no resource is parked under `token`.
    pub fn resume(
        pool: &Arc<SharedPool<C>>,
        token: &str,
        borrower: BorrowerInfo,
    ) -> Option<(Self, Box<Pooled<C>>)> {
        let (id, pooled) = pool.transition(|inner, now| inner.state.resume(token, now))?;
        let request = Self {
            pool: Arc::clone(pool),
            id,
            borrower,
            allowed_tags: Tags::ALL,
            started: Timestamp::now(),
            is_queued: false,
            deadlock_deadline: None,
            is_uncounted: false,
        };
        Some((request, pooled))
    }

    /// Waits for a resource, until `timeout` after the request was created.
    pub async fn wait(
        &mut self,
        timeout: Duration,
    ) -> Result<Box<Pooled<C>>, AcquireError<C::Error>> {
        let deadline = self.started + timeout;
        if let Some(deadlock_deadline) = self
            .deadlock_deadline
            .take()
            .filter(|&time| time <= deadline)
        {
            if let Some(result) = self.wait_until(deadlock_deadline).await {
                return result;
            }
            let error = self.pool.transition(|inner, now| {
                inner
                    .state
                    .is_deadlocked()
                    .then(|| self.fail(inner, DEADLOCK_CAUSE, now))
            });
            if let Some(error) = error {
                self.pool.log(
                    Level::Warning,
                    format!("refused a borrow at {}: {DEADLOCK_CAUSE}", self.borrower),
                );
                return Err(error);
            }
        }
        self.wait_until(deadline).await.unwrap_or_else(|| {
            let cause = format!("borrow_timeout={:.3} s expired", timeout.as_secs_f64());
            Err(self
                .pool
                .transition(|inner, now| self.fail(inner, &cause, now)))
        })
    }

    async fn wait_until(
        &mut self,
        deadline: Timestamp,
    ) -> Option<Result<Box<Pooled<C>>, AcquireError<C::Error>>> {
        let assignment = poll_fn(|context| {
            self.pool
                .transition(|inner, _| inner.state.poll_waiter(self.id, context.waker()))
                .map_or(Poll::Pending, Poll::Ready)
        });
        let result = wait::timeout(deadline - Timestamp::now(), assignment).await;
        self.is_queued = result.is_none();
        result
    }

    fn fail(&self, inner: &mut Inner<C>, cause: &str, now: Timestamp) -> AcquireError<C::Error> {
        inner.state.cancel_waiter(self.id, now);
        inner.build_timeout_error(&self.pool, &self.borrower, cause, now)
    }

    /// Records that the borrower has received the resource. With a `holder`, it can be revoked.
    pub fn mark_borrowed(&mut self, holder: Option<Holder>) {
        self.pool.transition(|inner, now| {
            inner
                .holders
                .by_id
                .extend(holder.map(|holder| (self.id, holder)));
            if std::mem::take(&mut self.is_uncounted) {
                inner.counters.borrows += 1;
                inner.counters.wait_time.record(now - self.started);
            }
            inner
                .leak_detector
                .insert(self.id, self.borrower.clone(), now);
        });
    }

    /// Closes a resource that failed validation, and queues the request at its former position.
    pub fn reject(&mut self, pooled: Box<Pooled<C>>, reason: CloseReason) {
        self.is_queued = true;
        self.pool.transition(|inner, now| {
            inner.leak_detector.remove(self.id, now);
            inner.holders.by_id.remove(&self.id);
            self.clear_if_invalidated(inner, reason);
            inner
                .state
                .reject(self.id, pooled, reason, self.allowed_tags, now);
        });
    }

    pub fn release(&self, pooled: Box<Pooled<C>>, report: &ReleaseReport) {
        let outcome = report
            .close_reason
            .map_or_else(|| Ok(self.pool.connector.tags(&pooled.resource)), Err);
        let wakers = self.pool.transition(|inner, now| {
            inner.record_release(self.id, report, now);
            if let Err(reason) = outcome {
                self.clear_if_invalidated(inner, reason);
            }
            inner.state.release(self.id, pooled, outcome, now);
            inner.scan_holders(now)
        });
        wakers.into_iter().for_each(Waker::wake);
    }

    /// A resource from before the last `clear` says nothing about those opened since.
    fn clear_if_invalidated(&self, inner: &mut Inner<C>, reason: CloseReason) {
        if reason == CloseReason::Unresponsive {
            // The idle resources use the same network, and each would cost the same timeout.
            inner.state.close_idle_if(|_| Some(reason));
        }
        if self.pool.connector.invalidates_pool(reason) && inner.state.is_lease_current(self.id) {
            inner.state.clear();
        }
    }

    /// Returns the token that resumes the resource.
    pub fn park(&self, pooled: Box<Pooled<C>>) -> String {
        let mut random = [0; 16];
        fill_random(&mut random);
        let token = hex::encode(random);
        self.pool.transition(|inner, now| {
            inner.record_release(self.id, &ReleaseReport::default(), now);
            inner.state.park(self.id, pooled, token.clone(), now);
        });
        token
    }
}

impl<C: Connector> Drop for AcquireRequest<C> {
    fn drop(&mut self) {
        if self.is_queued && self.pool.generation.is_current() {
            self.pool
                .transition(|inner, now| inner.state.cancel_waiter(self.id, now));
        }
    }
}

impl<C: Connector> Inner<C> {
    fn record_release(&mut self, id: RequestId, report: &ReleaseReport, now: Timestamp) {
        self.holders.by_id.remove(&id);
        let counters = &mut self.counters;
        counters.revocations += u64::from(report.was_revoked);
        if let Some(use_time) = self.leak_detector.remove(id, now) {
            counters.use_time.record(use_time);
        }
        counters.resets += u64::from(report.was_reset);
        counters.reclaimed_leaks += u64::from(report.was_reclaimed);
        counters.add_custom(report.counters);
    }

    /// Counts a timeout, and describes the pool so that the message alone shows the cause.
    fn build_timeout_error(
        &mut self,
        pool: &SharedPool<C>,
        borrower: &BorrowerInfo,
        cause: &str,
        now: Timestamp,
    ) -> AcquireError<C::Error> {
        self.counters.timeouts += 1;
        let gauges = self.state.gauges();
        let max_size = match pool.spec.limits.max_size {
            usize::MAX => "unlimited".to_owned(),
            limit => limit.to_string(),
        };
        let noun = C::RESOURCE_NOUN;
        let mut message = format!(
            "no {noun} from pool {}: {cause} (max_size={max_size}: {} borrowed, {} parked, \
             {} idle, {} opening, {} closing, {} waiting)",
            escape_control_characters(&pool.name),
            gauges.borrowed,
            gauges.parked,
            gauges.idle,
            gauges.opening,
            gauges.closing,
            gauges.waiting,
        );
        if self.state.is_paused() {
            message += "; the pool is paused until `rpool unpause`";
        }
        let busy = (
            "running a statement".to_owned(),
            self.holders.count_by(|activity| activity == Activity::Busy),
        );
        let pinned = self
            .holders
            .count_pinned(C::PIN_REASONS)
            .map(|(reason, count)| (format!("pinned by {reason}"), count));
        let causes: Vec<_> = pinned
            .chain([busy])
            .filter(|&(_, count)| count > 0)
            .map(|(cause, count)| format!("{count} {cause}"))
            .collect();
        if !causes.is_empty() {
            let _ = write!(message, "; could not be revoked: {}", causes.join(", "));
        }
        if !self.leak_detector.is_empty() {
            let oldest = self.leak_detector.describe_oldest(now).join(", ");
            let _ = write!(message, "; held longest: {oldest}");
        }
        if borrower
            .pid
            .is_some_and(|pid| self.leak_detector.contains_pid(pid))
        {
            message += "; this process already holds a connection of this pool, and workers that \
                        each need two can starve each other";
        }
        if let Some((error, time)) = &self.last_connect_error {
            let age = (now - *time).as_secs_f64();
            let _ = write!(
                message,
                "; last failure to open a new {noun}, {age:.1} s ago: {error}"
            );
        }
        AcquireError::Timeout(message)
    }
}
