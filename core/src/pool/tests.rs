//! The shared pool and the registry, on a fake connector and a virtual clock.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::fake::{self, FakeConfig, FakeConnector, IDLE_TIMEOUT, OUTDATED, PARK_TIMEOUT};
use super::*;
use crate::io::runtime::drive;
use crate::testing::run_on_virtual_clock;

const SECOND: Duration = Duration::from_secs(1);

type FakePool = Arc<SharedPool<FakeConnector>>;

struct TestLease(AcquireRequest<FakeConnector>, Box<Pooled<FakeConnector>>);

impl TestLease {
    fn release(self) -> u64 {
        let id = self.1.resource.id;
        self.0.release(self.1, &ReleaseReport::default());
        id
    }
}

fn create_registry(max_connections: Option<usize>) -> Arc<Registry<FakeConnector>> {
    Registry::new(fake::registry_options(max_connections))
}

fn create_pool(min_size: usize, max_size: usize) -> FakePool {
    create_registry(None).get_or_create_pool(&FakeConfig::new("pool", min_size, max_size))
}

async fn try_acquire(
    pool: &FakePool,
    allowed_tags: Tags,
) -> Result<TestLease, AcquireError<String>> {
    pool.activate()?;
    let call_site = Some(CallSite {
        file: "app.py".into(),
        line: 7,
    });
    let mut request = AcquireRequest::enqueue(
        pool,
        BorrowerInfo {
            call_site,
            pid: None,
        },
        allowed_tags,
    )?;
    let pooled = drive(request.wait(3 * SECOND)).await?;
    request.mark_borrowed(None);
    Ok(TestLease(request, pooled))
}

async fn acquire(pool: &FakePool) -> TestLease {
    try_acquire(pool, Tags::ALL).await.unwrap()
}

fn get_closed(pool: &FakePool) -> Vec<(u64, CloseReason)> {
    pool.connector.state().closed.clone()
}

#[test]
fn release_wakes_waiters_in_arrival_order() {
    run_on_virtual_clock(async {
        let pool = create_pool(0, 1);
        let first = acquire(&pool).await;
        let (sender, receiver) = std::sync::mpsc::channel();
        for index in 0..3 {
            let (pool, sender) = (Arc::clone(&pool), sender.clone());
            tokio::spawn(async move { sender.send((index, acquire(&pool).await.release())) });
            sleep(SECOND / 10).await;
        }
        first.release();
        sleep(SECOND / 10).await;
        assert_eq!(
            receiver.try_iter().collect::<Vec<_>>(),
            [(0, 1), (1, 1), (2, 1)]
        );
    });
}

#[test]
fn timeout_names_the_option_and_the_holder() {
    run_on_virtual_clock(async {
        let pool = create_pool(0, 1);
        let (_lease, started) = (acquire(&pool).await, Instant::now());
        let Err(AcquireError::Timeout(message)) = try_acquire(&pool, Tags::ALL).await else {
            panic!("the pool is full");
        };
        assert_eq!(started.elapsed().as_secs(), 3);
        assert!(
            message.contains("borrow_timeout=3.000 s expired"),
            "{message}"
        );
        assert!(
            message.contains("held longest: app.py:7 for 3.0 s"),
            "{message}"
        );
        assert_eq!(
            (pool.stats().counters.timeouts, pool.gauges().waiting),
            (1, 0)
        );
    });
}

#[test]
fn transient_connect_errors_are_retried_and_permanent_ones_reported() {
    run_on_virtual_clock(async {
        let pool = create_pool(0, 2);
        pool.connector.state().connect_errors = ["starting", "starting"].into();
        let _lease = acquire(&pool).await;
        pool.connector.state().connect_errors = ["denied"].into();
        let error = try_acquire(&pool, Tags::ALL).await.err();
        assert_eq!(error, Some(AcquireError::Connect("denied".into())));
        assert_eq!(
            (pool.stats().counters.connect_failures, pool.gauges().size()),
            (3, 1)
        );
    });
}

#[test]
fn maintenance_applies_idle_and_park_timeouts() {
    run_on_virtual_clock(async {
        let pool = create_pool(0, 2);
        let (idle, parked) = (acquire(&pool).await, acquire(&pool).await);
        idle.release();
        let token = parked.0.park(parked.1);
        sleep(PARK_TIMEOUT + SECOND).await;
        assert_eq!(get_closed(&pool), [(2, CloseReason::ParkTimeout)]);
        assert!(AcquireRequest::resume(&pool, &token, BorrowerInfo::default()).is_none());
        sleep(IDLE_TIMEOUT - PARK_TIMEOUT).await;
        assert_eq!(get_closed(&pool)[1..], [(1, CloseReason::IdleTimeout)]);
    });
}

#[test]
fn min_size_is_restored_after_an_outage_in_a_long_unused_pool() {
    run_on_virtual_clock(async {
        let pool = create_pool(2, 4);
        pool.activate().unwrap();
        sleep(62 * SECOND).await;
        pool.connector.state().connect_errors = ["refused", "refused"].into();
        pool.connector.state().broken = vec![(1, CloseReason::Lost), (2, CloseReason::Lost)];
        sleep(SECOND + SECOND / 2).await;
        assert_eq!(pool.gauges().size(), 0);
        sleep(3 * SECOND).await;
        assert_eq!(pool.gauges().idle, 2);
    });
}

#[test]
fn invalidating_rejection_clears_the_pool_once() {
    run_on_virtual_clock(async {
        let pool = create_pool(0, 4);
        let (mut first, mut second) = (acquire(&pool).await, acquire(&pool).await);
        acquire(&pool).await.release();
        first.0.reject(first.1, OUTDATED);
        let replacement = drive(first.0.wait(9 * SECOND)).await.unwrap();
        assert_eq!(
            get_closed(&pool),
            [(3, CloseReason::Cleared), (1, OUTDATED)]
        );
        TestLease(first.0, replacement).release();
        second.0.reject(second.1, OUTDATED);
        assert_eq!(
            drive(second.0.wait(9 * SECOND)).await.unwrap().resource.id,
            4
        );
        assert!(
            pool.stats()
                .retired()
                .any(|retired| retired == ("outdated", 2))
        );
    });
}

#[test]
fn request_gets_only_a_resource_whose_tags_it_allows() {
    run_on_virtual_clock(async {
        for (max_size, expected_closed) in [(2, vec![]), (1, vec![(1, CloseReason::Evicted)])] {
            let pool = create_pool(0, max_size);
            let mut lease = acquire(&pool).await;
            lease.1.resource.tags = Tags(0b11);
            lease.release();
            assert_eq!(try_acquire(&pool, Tags(0b111)).await.unwrap().release(), 1);
            assert_eq!(try_acquire(&pool, Tags(0b01)).await.unwrap().release(), 2);
            assert_eq!(get_closed(&pool), expected_closed);
        }
    });
}

#[test]
fn registry_has_one_uniquely_named_pool_for_each_config() {
    run_on_virtual_clock(async {
        let registry = create_registry(None);
        let pools =
            [1, 2, 1].map(|size| registry.get_or_create_pool(&FakeConfig::new("pool", 0, size)));
        assert!(Arc::ptr_eq(&pools[0], &pools[2]));
        assert_eq!([&pools[0].name, &pools[1].name], ["pool", "pool#2"]);
        drop(pools);
        assert!(registry.pools().is_empty());
    });
}

/// Uses a new pool for each label in turn, and returns the pools.
async fn use_pools(
    registry: &Arc<Registry<FakeConnector>>,
    labels: &[&str],
    min_size: usize,
) -> Vec<FakePool> {
    let mut pools = Vec::new();
    for label in labels {
        let pool = registry.get_or_create_pool(&FakeConfig::new(label, min_size, 1));
        acquire(&pool).await.release();
        sleep(SECOND / 10).await;
        pools.push(pool);
    }
    sleep(2 * SECOND).await;
    pools
}

fn count_idle(pools: &[FakePool]) -> Vec<usize> {
    pools.iter().map(|pool| pool.gauges().idle).collect()
}

#[test]
fn idle_limits_evict_the_least_recently_used_resources() {
    run_on_virtual_clock(async {
        for min_size in [0, 1] {
            let labels = ["a@y", "a@x", "b@x", "c@x", "a@x", "d@x"];
            let pools = use_pools(&create_registry(None), &labels, min_size).await;
            assert_eq!(count_idle(&pools), [1, 1, 0, 1, 1, 1]);
            assert!(pools.iter().all(|pool| pool.stats().counters.opened == 1));

            let labels = ["@1", "@2", "@3", "@4", "@5", "@6", "@7"];
            let pools = use_pools(&create_registry(None), &labels, min_size).await;
            assert_eq!(count_idle(&pools), [0, 0, 1, 1, 1, 1, 1]);
        }
    });
}

#[test]
fn idle_limits_do_not_override_max_size_of_one_pool() {
    run_on_virtual_clock(async {
        let pool = create_pool(9, 9);
        pool.activate().unwrap();
        sleep(3 * SECOND).await;
        assert_eq!((pool.gauges().idle, get_closed(&pool)), (9, vec![]));
    });
}

#[test]
fn full_server_or_connection_limit_does_not_affect_other_servers() {
    run_on_virtual_clock(async {
        let registry = create_registry(Some(1));
        let pools = use_pools(&registry, &["a@x"], 0).await;
        let pool = registry.get_or_create_pool(&FakeConfig::new("a@y", 0, 1));
        pool.connector.state().connect_errors = ["full"].into();
        acquire(&pool).await.release();
        assert_eq!(count_idle(&pools), [1]);
    });
}

fn enqueue_nested(pool: &FakePool) -> Result<AcquireRequest<FakeConnector>, AcquireError<String>> {
    let priority = Priority {
        held_count: 1,
        ..Priority::default()
    };
    AcquireRequest::enqueue_with_priority(pool, BorrowerInfo::default(), Tags::ALL, priority)
}

#[test]
fn nested_request_goes_first_and_deadlock_fails_at_once() {
    run_on_virtual_clock(async {
        let pool = create_pool(0, 2);
        let (_first, second) = (acquire(&pool).await, acquire(&pool).await);
        let _earlier = AcquireRequest::enqueue(&pool, BorrowerInfo::default(), Tags::ALL).unwrap();
        let mut nested = enqueue_nested(&pool).unwrap();
        assert!(
            matches!(drive(enqueue_nested(&pool).unwrap().wait(SECOND)).await, Err(AcquireError::Timeout(message)) if message.contains("deadlock"))
        );
        let id = second.release();
        assert_eq!(drive(nested.wait(SECOND)).await.unwrap().resource.id, id);
    });
}

#[test]
fn last_slot_is_reserved_for_a_time_after_a_nested_request() {
    run_on_virtual_clock(async {
        let pool = create_pool(0, 2);
        let _outer = acquire(&pool).await;
        let (mut nested, started) = (enqueue_nested(&pool).unwrap(), Instant::now());
        let pooled = drive(nested.wait(SECOND)).await.unwrap();
        TestLease(nested, pooled).release();
        assert_eq!(acquire(&pool).await.release(), 2);
        assert!(started.elapsed() >= state::NESTED_RESERVATION_TIME);
    });
}

#[test]
fn names_stay_unique_and_are_reused() {
    run_on_virtual_clock(async {
        let registry = create_registry(None);
        let create = |label, size| registry.get_or_create_pool(&FakeConfig::new(label, 0, size));
        let _colliding = create("pool#2", 1);
        let mut pools: Vec<_> = (1..=10_000).map(|size| create("pool", size)).collect();
        assert_eq!(
            [&pools[1].name, &pools[9_999].name],
            ["pool#3", "pool#10001"]
        );
        pools.remove(0);
        assert_eq!(create("pool", 20_000).name, "pool");
    });
}

#[test]
fn paused_registry_queues_borrowers_and_closes_released_resources() {
    run_on_virtual_clock(async {
        let pool = create_pool(1, 2);
        let lease = acquire(&pool).await;
        pool.registry.set_paused(true);
        lease.release();
        let new_pool = pool
            .registry
            .get_or_create_pool(&FakeConfig::new("new", 0, 1));
        let result = try_acquire(&new_pool, Tags::ALL).await;
        assert!(
            matches!(result, Err(AcquireError::Timeout(message)) if message.contains("paused"))
        );
        let waiting_pool = Arc::clone(&pool);
        let waiter = tokio::spawn(async move { acquire(&waiting_pool).await.release() });
        sleep(SECOND).await;
        assert_eq!((pool.gauges().size(), pool.gauges().waiting), (0, 1));
        pool.registry.set_paused(false);
        waiter.await.unwrap();
    });
}

#[test]
fn full_server_or_connection_limit_evicts_another_pools_idle_resource() {
    run_on_virtual_clock(async {
        for (max_connections, connect_errors) in [(None, vec!["full"]), (Some(1), vec![])] {
            let registry = create_registry(max_connections);
            let [first, second] =
                ["a", "b"].map(|label| registry.get_or_create_pool(&FakeConfig::new(label, 0, 1)));
            acquire(&first).await.release();
            second.connector.state().connect_errors = connect_errors.into();
            acquire(&second).await.release();
            assert_eq!(get_closed(&first), [(1, CloseReason::Evicted)]);
        }
    });
}

#[test]
fn shutdown_closes_idle_and_parked_resources() {
    run_on_virtual_clock(async {
        let pool = create_pool(0, 3);
        let (idle, parked, _held) = (
            acquire(&pool).await,
            acquire(&pool).await,
            acquire(&pool).await,
        );
        idle.release();
        parked.0.park(parked.1);
        drive(pool.registry.shut_down()).await;
        assert_eq!(
            get_closed(&pool),
            [(1, CloseReason::Cleared), (2, CloseReason::ParkTimeout)]
        );
    });
}
