//! Seeded models of the race between a revocation and the holder's next operation.

use std::collections::HashMap;
use std::task::Wake;

use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

use super::*;
use crate::io::runtime::drive;
use crate::pool::fake::{self, FakeConfig, FakeConnector};
use crate::pool::{
    AcquireError, AcquireRequest, BorrowerInfo, Pooled, Priority, Registry, ReleaseReport, Tags,
};
use crate::testing::run_on_virtual_clock;

const MAX_SIZE: usize = 3;
const BORROWER_COUNT: u64 = 12;
const OPERATION_COUNT: usize = 60;
/// Far below the longest pause of a holder, which a waiter would otherwise have to outlast.
const MAX_WAIT: Duration = Duration::from_millis(400);
const LONG_PAUSE: Duration = Duration::from_secs(5);

type FakePool = Arc<SharedPool<FakeConnector>>;
type Lease = (AcquireRequest<FakeConnector>, Box<Pooled<FakeConnector>>);
type Slot = RevocableSlot<Lease, ()>;

#[derive(Default)]
struct Signal(Notify);

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.0.notify_one();
    }
}

/// A borrower, and the task of its process that serves revocations.
struct Borrower {
    id: u64,
    pool: FakePool,
    slot: Slot,
    signal: Arc<Signal>,
    /// The borrower that each resource was last assigned to.
    assignments: Arc<Mutex<HashMap<u64, u64>>>,
}

impl Borrower {
    fn start(
        id: u64,
        pool: &FakePool,
        assignments: &Arc<Mutex<HashMap<u64, u64>>>,
        seed: u64,
    ) -> Arc<Self> {
        let borrower = Arc::new(Self {
            id,
            pool: Arc::clone(pool),
            slot: Slot::new(Arc::default()),
            signal: Arc::default(),
            assignments: Arc::clone(assignments),
        });
        let (this, mut rng) = (Arc::clone(&borrower), fastrand::Rng::with_seed(!seed));
        tokio::spawn(async move {
            loop {
                this.signal.0.notified().await;
                // The holder can take the lease back, and offer it again, during this delay.
                sleep(Duration::from_millis(rng.u64(0..4))).await;
                if let Some((request, pooled)) = this.slot.revoke(|_| Ok(())) {
                    request.release(
                        pooled,
                        &ReleaseReport {
                            was_revoked: true,
                            ..ReleaseReport::default()
                        },
                    );
                }
            }
        });
        borrower
    }

    async fn acquire(&self, is_continuation: bool) -> Result<Lease, AcquireError<String>> {
        let priority = Priority {
            is_continuation,
            ..Priority::default()
        };
        let mut request = AcquireRequest::enqueue_with_priority(
            &self.pool,
            BorrowerInfo::default(),
            Tags::ALL,
            priority,
        )?;
        let pooled = drive(request.wait(MAX_WAIT)).await?;
        self.slot.status.set(Activity::Busy);
        request.mark_borrowed(Some(Holder {
            status: Arc::clone(&self.slot.status),
            waker: Arc::clone(&self.signal).into(),
        }));
        lock(&self.assignments).insert(pooled.resource.id, self.id);
        Ok((request, pooled))
    }

    async fn run(self: Arc<Self>, seed: u64) {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut lease = self.acquire(false).await.unwrap();
        for _ in 0..OPERATION_COUNT {
            sleep(Duration::from_millis(rng.u64(0..3))).await;
            assert_eq!(
                lock(&self.assignments)[&lease.1.resource.id],
                self.id,
                "seed {seed}"
            );
            let pause = match rng.u8(0..20) {
                0 => LONG_PAUSE,
                1 | 2 => {
                    lease.0.release(lease.1, &ReleaseReport::default());
                    lease = self.acquire(false).await.unwrap();
                    continue;
                }
                3 | 4 => {
                    self.slot.status.set(Activity::Pinned(0));
                    sleep(Duration::from_millis(5)).await;
                    continue;
                }
                _ => Duration::from_millis(rng.u64(0..6)),
            };
            self.slot.offer(lease, Activity::Idle(Timestamp::now()));
            sleep(pause).await;
            lease = match self.slot.take_back() {
                Possession::Held(lease) => lease,
                Possession::Revoked(()) => self.acquire(true).await.unwrap(),
            };
        }
        lease.0.release(lease.1, &ReleaseReport::default());
    }
}

fn create_pool(max_size: usize) -> FakePool {
    let pool = Registry::new(fake::registry_options(None))
        .get_or_create_pool(&FakeConfig::new("pool", 0, max_size));
    pool.activate().unwrap();
    pool
}

#[test]
fn no_operation_uses_a_revoked_lease_and_no_slot_or_waiter_is_lost() {
    for seed in 0..20 {
        run_on_virtual_clock(async {
            let (pool, assignments) = (create_pool(MAX_SIZE), Arc::default());
            let tasks: Vec<_> = (0..BORROWER_COUNT)
                .map(|id| (id, seed * BORROWER_COUNT + id))
                .map(|(id, seed)| {
                    tokio::spawn(Borrower::start(id, &pool, &assignments, seed).run(seed))
                })
                .collect();
            for task in tasks {
                task.await.unwrap();
            }
            let stats = pool.stats();
            assert_eq!(
                (
                    stats.gauges.borrowed,
                    stats.gauges.waiting,
                    stats.count_pinned()
                ),
                (0, 0, 0)
            );
            assert!(stats.counters.revocations > 20, "seed {seed}");
            let mut leases = Vec::new();
            for id in 0..MAX_SIZE as u64 {
                leases.push(
                    Borrower::start(id, &pool, &assignments, seed)
                        .acquire(false)
                        .await
                        .unwrap(),
                );
            }
        });
    }
}

#[test]
fn lease_is_revoked_only_for_a_waiter_and_never_while_pinned() {
    run_on_virtual_clock(async {
        let (pool, assignments) = (create_pool(1), Arc::default());
        let [holder, waiter] = [0, 1].map(|id| Borrower::start(id, &pool, &assignments, 0));
        holder.slot.offer(
            holder.acquire(false).await.unwrap(),
            Activity::Idle(Timestamp::now()),
        );
        sleep(LONG_PAUSE).await;
        let Possession::Held(lease) = holder.slot.take_back() else {
            panic!("nobody was waiting");
        };
        holder.slot.status.set(Activity::Pinned(0));
        let result = waiter.acquire(false).await;
        assert!(
            matches!(result, Err(AcquireError::Timeout(message)) if message.contains("1 pinned by lock"))
        );
        holder.slot.offer(lease, Activity::Idle(Timestamp::now()));
        let started = Instant::now();
        assert!(waiter.acquire(false).await.is_ok() && started.elapsed() >= MIN_IDLE_TIME);
        assert!(matches!(holder.slot.take_back(), Possession::Revoked(())));
    });
}

#[test]
fn temporary_pin_expires() {
    run_on_virtual_clock(async {
        let (pool, assignments) = (create_pool(1), Arc::default());
        let [holder, waiter] = [0, 1].map(|id| Borrower::start(id, &pool, &assignments, 0));
        let lease = holder.acquire(false).await.unwrap();
        holder.slot.offer(
            lease,
            Activity::PinnedUntil(0, Timestamp::now() + MAX_WAIT * 3 / 2),
        );
        assert!(waiter.acquire(false).await.is_err() && pool.stats().count_pinned() == 1);
        assert!(waiter.acquire(false).await.is_ok() && pool.stats().count_pinned() == 0);
    });
}

#[test]
fn continuation_precedes_only_recent_waiters() {
    run_on_virtual_clock(async {
        let (pool, assignments) = (create_pool(1), Arc::default());
        let lease = Borrower::start(0, &pool, &assignments, 0)
            .acquire(false)
            .await
            .unwrap();
        let order = Arc::new(Mutex::new(Vec::new()));
        let mut tasks = Vec::new();
        for (id, is_continuation, delay) in [(1, false, 200), (2, false, 10), (3, true, 10)] {
            let (borrower, order) = (
                Borrower::start(id, &pool, &assignments, 0),
                Arc::clone(&order),
            );
            tasks.push(tokio::spawn(async move {
                let (request, pooled) = borrower.acquire(is_continuation).await.unwrap();
                lock(&order).push(id);
                request.release(pooled, &ReleaseReport::default());
            }));
            sleep(Duration::from_millis(delay)).await;
        }
        lease.0.release(lease.1, &ReleaseReport::default());
        for task in tasks {
            task.await.unwrap();
        }
        assert_eq!(*lock(&order), [1, 3, 2]);
    });
}

#[test]
fn lease_has_one_owner_when_threads_race() {
    let slot = RevocableSlot::<u32, u32>::new(Arc::default());
    let is_done = std::sync::atomic::AtomicBool::new(false);
    let (revoked, replaced) = std::thread::scope(|scope| {
        let revoker = scope.spawn(|| {
            let mut revoked = Vec::new();
            while !is_done.load(std::sync::atomic::Ordering::Relaxed) {
                if let idle @ Activity::Idle(since) = slot.status.get() {
                    slot.status.replace(idle, Activity::Requested(since));
                }
                revoked.extend(slot.revoke(|&mut lease| Ok(lease)));
                std::thread::yield_now();
            }
            revoked
        });
        let (mut rng, mut replaced) = (fastrand::Rng::with_seed(1), Vec::new());
        for lease in 0.. {
            slot.offer(lease, Activity::Idle(Timestamp(lease.into())));
            if rng.bool() {
                std::thread::yield_now();
            }
            match slot.take_back() {
                Possession::Held(held) => assert_eq!(held, lease),
                Possession::Revoked(replacement) => replaced.push(replacement),
            }
            if replaced.len() == 200 {
                break;
            }
        }
        is_done.store(true, std::sync::atomic::Ordering::Relaxed);
        (revoker.join().unwrap(), replaced)
    });
    assert_eq!(revoked, replaced);
}
