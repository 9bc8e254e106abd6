//! A handle on a process-wide pool.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::connection::Connection;
use super::lease::{Lease, LeaseRequest};
use super::registry::{self, PoolExtension, PostgresPool};
use crate::io::fork::{self, PerProcess};
use crate::io::wait;
use crate::keeper::RESPONSE_TIMEOUT;
use crate::pool::CallSite;
use crate::pool::stats::Stats;
use crate::postgres::config::{Config, PoolMode, Source};
use crate::postgres::error::{Error, Result};

#[derive(Clone, Debug, Default)]
pub struct BorrowOptions {
    /// Overrides `borrow_timeout`.
    pub timeout: Option<Duration>,
    pub call_site: Option<CallSite>,
    /// Identifies the task that borrows, if the thread does not. See [`Pool::is_shared`].
    pub task_id: Option<u64>,
}

/// Its clones are the same handle. In a forked child it refers to the child's own pool.
#[derive(Clone)]
pub struct Pool(Arc<Handle>);

struct Handle {
    config: Arc<Config>,
    is_exclusive: bool,
    reference: PerProcess<PoolReference>,
}

/// Counts toward a pool's `handle_count` until it is closed or dropped.
struct PoolReference {
    shared: Arc<PostgresPool>,
    is_counted: AtomicBool,
    /// It also counts toward `exclusive_count`, which the caller of `new` has incremented.
    /// That lasts while a closed handle's connections are borrowed, as they use up its limit.
    is_exclusive: AtomicBool,
}

impl PoolReference {
    fn new(shared: Arc<PostgresPool>, is_exclusive: bool) -> Self {
        PoolExtension::of(&shared)
            .handle_count
            .fetch_add(1, Ordering::Relaxed);
        Self {
            shared,
            is_counted: AtomicBool::new(true),
            is_exclusive: AtomicBool::new(is_exclusive),
        }
    }

    /// Returns true if this was the pool's last handle.
    fn decrement_count(&self) -> bool {
        if !self.is_counted.swap(false, Ordering::Relaxed) {
            return false;
        }
        let extension = PoolExtension::of(&self.shared);
        // A keeper's workers must keep sharing one pool when they replace their handles.
        if extension.keeper.is_some() {
            self.release_claim();
        }
        extension.handle_count.fetch_sub(1, Ordering::Relaxed) == 1
    }

    fn release_claim(&self) {
        if self.is_exclusive.swap(false, Ordering::Relaxed) {
            let count = &PoolExtension::of(&self.shared).exclusive_count;
            count.fetch_sub(1, Ordering::Relaxed);
        }
    }
}

impl Drop for PoolReference {
    fn drop(&mut self) {
        self.decrement_count();
        self.release_claim();
    }
}

impl Pool {
    /// Finds or creates the pool of this configuration. It connects now only for `min_size`.
    pub fn open(source: &Source<'_>) -> Result<Self> {
        Self::create_handle(registry::find_pool(source)?, false)
    }

    /// As [`Self::open`], but two open handles from this function never share a pool or its limits.
    pub fn open_exclusive(source: &Source<'_>) -> Result<Self> {
        Self::create_handle(registry::claim_pool(source)?, true)
    }

    fn create_handle(shared: Arc<PostgresPool>, is_exclusive: bool) -> Result<Self> {
        let handle = Handle {
            config: Arc::clone(shared.connector.config()),
            is_exclusive,
            reference: PerProcess::new(),
        };
        let cell = handle.reference.cell();
        let reference = cell.get_or_init(|| PoolReference::new(shared, is_exclusive));
        if handle.config.pool.min_size > 0 {
            reference.shared.activate()?;
        }
        Ok(Self(Arc::new(handle)))
    }

    fn reference(&self) -> &PoolReference {
        self.0.reference.cell().get_or_init(|| {
            let shared = registry::get_registry().get_or_create_pool(&self.0.config);
            PoolExtension::of(&shared)
                .exclusive_count
                .fetch_add(usize::from(self.0.is_exclusive), Ordering::Relaxed);
            PoolReference::new(shared, self.0.is_exclusive)
        })
    }

    pub(super) fn shared(&self) -> &Arc<PostgresPool> {
        &self.reference().shared
    }

    pub fn config(&self) -> &Arc<Config> {
        &self.0.config
    }

    /// Whether it has `pool_mode=transaction`, and so tracks which thread or task holds a connection.
    pub fn is_shared(&self) -> bool {
        self.0.config.pool.pool_mode == PoolMode::Transaction
    }

    pub fn is_same_pool(&self, other: &Self) -> bool {
        Arc::ptr_eq(self.shared(), other.shared())
    }

    pub fn borrow(
        &self,
        options: BorrowOptions,
    ) -> impl Future<Output = Result<Connection>> + Send + use<> {
        let pool = self.clone();
        async move {
            let request = LeaseRequest::new(options);
            let lease = fork::confine_to_process(Lease::acquire(pool.shared(), &request))
                .await
                .ok_or_else(Error::inherited)??;
            Ok(Connection::new(pool, lease, request))
        }
    }

    pub fn resume(
        &self,
        token: &str,
        call_site: Option<CallSite>,
    ) -> impl Future<Output = Result<Connection>> + Send + use<> {
        let (pool, token) = (self.clone(), token.to_owned());
        async move {
            let request = LeaseRequest::new(BorrowOptions {
                call_site,
                ..BorrowOptions::default()
            });
            let resume = Lease::resume(pool.shared(), token, &request);
            let lease = fork::confine_to_process(resume)
                .await
                .ok_or_else(Error::inherited)??;
            Ok(Connection::new(pool, lease, request))
        }
    }

    /// Under a keeper these are the host's. Fails if the keeper is running and does not respond.
    pub fn fetch_stats(&self) -> impl Future<Output = Result<Stats>> + Send + use<> {
        self.fetch_stats_within(RESPONSE_TIMEOUT)
    }

    /// [`Self::fetch_stats`] with a short timeout, for a synchronous call on an event loop.
    pub fn fetch_stats_blocking(&self) -> Result<Stats> {
        wait::block_on(self.fetch_stats_within(registry::BLOCKING_TIMEOUT))
    }

    fn fetch_stats_within(
        &self,
        timeout: Duration,
    ) -> impl Future<Output = Result<Stats>> + Send + use<> {
        let pool = self.clone();
        async move {
            let shared = pool.shared();
            let Some(keeper) = &PoolExtension::of(shared).keeper else {
                return Ok(shared.stats());
            };
            let stats = fork::confine_to_process(keeper.fetch_stats(timeout))
                .await
                .ok_or_else(Error::inherited)??;
            Ok(stats.unwrap_or_else(|| shared.stats()))
        }
    }

    /// Retires the pool's connections, borrowed ones when they are released. The future clears the
    /// keeper's pool, and fails if the keeper is running and does not respond.
    pub fn clear(&self) -> impl Future<Output = Result<()>> + Send + use<> {
        self.shared().clear();
        let pool = self.clone();
        async move {
            if let Some(keeper) = &PoolExtension::of(pool.shared()).keeper {
                fork::confine_to_process(keeper.clear())
                    .await
                    .ok_or_else(Error::inherited)??;
            }
            Ok(())
        }
    }

    /// Closes this handle. The last one clears the pool, except a keeper's, which others share.
    pub fn close(self) {
        if self.reference().decrement_count() {
            self.shared().drain();
        }
    }
}
