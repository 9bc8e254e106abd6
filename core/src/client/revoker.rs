//! This process's leases, and the background task that releases those that their pools request.

use std::collections::BTreeMap;
use std::io;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};

use super::lease::Lease;
use super::migration::{Detached, MoveCause};
use crate::io::clock::Timestamp;
use crate::io::event_waker::{EventWaker, Wakes};
use crate::io::fork::{Generation, PerProcess};
use crate::io::{lock, runtime};
use crate::pool::{Activity, LeaseStatus, RevocableSlot};
use crate::postgres::cancel_handle::CancelHandle;
use crate::postgres::session::PinReason;

pub(super) struct OfferedLease {
    pub lease: Box<Lease>,
    pub cancel_handle: Option<CancelHandle>,
}

pub(super) type LeaseSlot = RevocableSlot<OfferedLease, Box<Detached>>;

/// A pool's address, and the thread or task that borrowed from it.
pub(super) type Owner = (usize, u64);

#[derive(Default)]
struct Revoker {
    slots: Mutex<BTreeMap<(Owner, u64), Weak<LeaseSlot>>>,
    last_id: AtomicU64,
    waker: once_cell::sync::OnceCell<Arc<EventWaker>>,
}

static REVOKER: PerProcess<Revoker> = PerProcess::new();

/// Lists a lease until it is dropped.
pub(super) struct Registration {
    pub slot: Arc<LeaseSlot>,
    key: (Owner, u64),
    generation: Generation,
}

impl Registration {
    pub fn new(owner: Owner, status: Arc<LeaseStatus>) -> Self {
        let (revoker, slot) = (REVOKER.get(), Arc::new(LeaseSlot::new(status)));
        let key = (owner, revoker.last_id.fetch_add(1, Ordering::Relaxed));
        lock(&revoker.slots).insert(key, Arc::downgrade(&slot));
        Self {
            slot,
            key,
            generation: Generation::current(),
        }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if self.generation.is_current() {
            lock(&REVOKER.get().slots).remove(&self.key);
        }
    }
}

/// The leases of `owner` that cannot be revoked while it waits for another.
pub(super) fn count_held_leases(owner: Owner) -> usize {
    let slots = lock(&REVOKER.get().slots);
    let own = slots
        .range((owner, 0)..=(owner, u64::MAX))
        .filter_map(|(_, slot)| slot.upgrade());
    own.filter(|slot| matches!(slot.status.get(), Activity::Busy | Activity::Pinned(_)))
        .count()
}

/// Starts the task if necessary. The background thread must be running.
pub(super) fn get_waker() -> io::Result<&'static Arc<EventWaker>> {
    REVOKER.get().waker.get_or_try_init(|| {
        let waker = EventWaker::new()?;
        runtime::spawn(serve_requests(Arc::clone(&waker)));
        Ok(waker)
    })
}

async fn serve_requests(waker: Arc<EventWaker>) {
    let mut wakes = Wakes::new(&waker);
    loop {
        let requested: Vec<_> = lock(&REVOKER.get().slots)
            .values()
            .filter_map(Weak::upgrade)
            .filter(|slot| matches!(slot.status.get(), Activity::Requested(_)))
            .collect();
        requested
            .iter()
            .for_each(|slot| drop(slot.revoke(detach_lease)));
        wakes.next().await;
    }
}

fn detach_lease(offered: &mut OfferedLease) -> Result<Box<Detached>, Activity> {
    let stream = offered.lease.stream_mut();
    if stream.session.is_busy() {
        let (result, now) = (stream.poll(), Timestamp::now());
        if let Some(reason) = stream.session.find_pin(now) {
            return Err(Activity::Pinned(reason as u8));
        } else if result.is_ok() && stream.session.is_busy() {
            return Err(Activity::Idle(now));
        }
    }
    let was_cancelled = match &offered.cancel_handle {
        Some(handle) => handle
            .detach_unless_observed()
            .ok_or(Activity::Pinned(PinReason::BackendPid as u8))?,
        None => false,
    };
    if was_cancelled {
        offered.lease.session_mut().mark_cancelled();
    }
    Ok(Detached::new(&mut offered.lease, MoveCause::Revoked))
}
