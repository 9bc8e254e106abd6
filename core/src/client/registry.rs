//! This process's PostgreSQL pools.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use crate::bounded_cache::BoundedCache;
use crate::io::clock::Timestamp;
use crate::io::fork::PerProcess;
use crate::io::log::Level;
use crate::io::{lock, runtime, wait};
use crate::keeper::{self, IdleChannels, KeeperClient, KeeperError};
use crate::pool::stats::Stats;
use crate::pool::{Registry, RegistryOptions, SharedPool, metrics};
use crate::postgres::config::{self, Config, Source};
use crate::postgres::connector::PostgresConnector;
use crate::postgres::error::Result;

/// After this long a source is resolved again, so that a changed password or service file applies.
const SOURCE_CACHE_TTL: Duration = Duration::from_secs(1);
const SOURCE_CACHE_SIZE: usize = 1024;
/// How long a synchronous call, which may run on an event loop, waits for the keeper.
pub(super) const BLOCKING_TIMEOUT: Duration = Duration::from_millis(500);

pub(super) type PostgresPool = SharedPool<PostgresConnector>;

type SourceCache = BoundedCache<Vec<u8>, (Weak<PostgresPool>, Timestamp)>;

struct ProcessPools {
    registry: Arc<Registry<PostgresConnector>>,
    by_source: Mutex<SourceCache>,
    idle_channels: Arc<IdleChannels<PostgresConnector>>,
}

impl Default for ProcessPools {
    fn default() -> Self {
        Self {
            registry: Registry::new(RegistryOptions::default()),
            idle_channels: Arc::default(),
            by_source: Mutex::new(BoundedCache::new(SOURCE_CACHE_SIZE)),
        }
    }
}

static POOLS: PerProcess<ProcessPools> = PerProcess::new();

/// This layer's state for one pool.
pub(super) struct PoolExtension {
    pub handle_count: AtomicUsize,
    /// The open handles from `Pool::open_exclusive`.
    pub exclusive_count: AtomicUsize,
    /// If set, the pool itself serves only while the keeper is unavailable.
    pub keeper: Option<KeeperClient<PostgresConnector>>,
}

impl PoolExtension {
    pub fn of(pool: &PostgresPool) -> &Self {
        pool.extension(|| Self {
            handle_count: AtomicUsize::new(0),
            exclusive_count: AtomicUsize::new(0),
            keeper: create_keeper_client(pool),
        })
    }
}

fn create_keeper_client(pool: &PostgresPool) -> Option<KeeperClient<PostgresConnector>> {
    let config = pool.connector.config();
    let path = config.pool.keeper.clone()?;
    if config.has_password_function() {
        let message =
            "it stays in this process, as a password function cannot be sent to the keeper";
        pool.log(Level::Warning, message);
        return None;
    }
    let client = KeeperClient::new(
        path,
        &**config,
        config.pool.max_size,
        pool.executor().clone(),
        Arc::clone(&POOLS.get().idle_channels),
    );
    Some(client)
}

pub(super) fn get_registry() -> &'static Arc<Registry<PostgresConnector>> {
    &POOLS.get().registry
}

/// The result is cached, as PHP resolves its DSN in every request.
pub(super) fn find_pool(source: &Source<'_>) -> Result<Arc<PostgresPool>> {
    let (pools, key, now) = (POOLS.get(), build_source_key(source), Timestamp::now());
    let cached = lock(&pools.by_source)
        .get(&key)
        .and_then(|(pool, since)| (now - *since < SOURCE_CACHE_TTL).then(|| pool.upgrade())?);
    if let Some(pool) = cached {
        return Ok(pool);
    }
    let pool = pools
        .registry
        .get_or_create_pool(&Arc::new(Config::resolve(source)?));
    lock(&pools.by_source).insert(key, (Arc::downgrade(&pool), now), 1);
    Ok(pool)
}

/// Claims the first pool with these settings that has no exclusive handle. The instance numbers
/// start at 0 in each process, so that a keeper's workers share their pools by creation order.
pub(super) fn claim_pool(source: &Source<'_>) -> Result<Arc<PostgresPool>> {
    let mut config = Config::resolve(source)?;
    loop {
        let pool = get_registry().get_or_create_pool(&Arc::new(config.clone()));
        let count = &PoolExtension::of(&pool).exclusive_count;
        if count
            .compare_exchange(0, 1, Ordering::Relaxed, Ordering::Relaxed)
            .is_ok()
        {
            return Ok(pool);
        }
        config.instance += 1;
    }
}

fn build_source_key(source: &Source<'_>) -> Vec<u8> {
    let key = (
        (
            source.conninfo,
            source.overrides,
            source.defaults,
            source.workers,
        ),
        source.password.as_ref().map(|function| function.identity),
        config::environment_fingerprint(),
    );
    let mut bytes = Vec::with_capacity(256);
    postcard::to_extend(&key, &mut bytes).expect("strings and numbers are serializable");
    bytes
}

/// The stats of every pool of this process or, under a keeper, of the host.
pub fn all_stats() -> Result<Vec<Stats>> {
    let (mut stats, mut queried_keepers) = (Vec::new(), Vec::new());
    for pool in get_registry().pools() {
        let path = PoolExtension::of(&pool)
            .keeper
            .as_ref()
            .map(|keeper| keeper.path().to_owned());
        if path.is_some() && queried_keepers.contains(&path) {
            continue;
        }
        match path
            .as_deref()
            .map(|path| keeper::request_all_stats(path, BLOCKING_TIMEOUT, false))
        {
            Some(Ok(pools)) => {
                stats.extend(pools);
                queried_keepers.push(path);
            }
            None | Some(Err(KeeperError::Unavailable(_))) => stats.push(pool.stats()),
            Some(Err(error)) => return Err(error.into()),
        }
    }
    stats.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(stats)
}

/// [`all_stats`] in Prometheus's text format.
pub fn metrics() -> Result<String> {
    Ok(metrics::render(&all_stats()?))
}

/// Closes every connection that is not borrowed, and stops the background thread permanently.
pub fn shutdown() {
    if runtime::is_running() {
        wait::block_on(get_registry().shut_down());
        runtime::stop();
    }
}
