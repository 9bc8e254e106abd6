//! A physical connection borrowed from this process's pool or the keeper's. Dropping releases it.

use std::sync::Arc;
use std::time::Duration;

use super::migration::MoveCause;
use super::pool::BorrowOptions;
use super::registry::{PoolExtension, PostgresPool};
use super::revoker::{self, LeaseSlot, Owner, Registration};
use crate::io::clock::Timestamp;
use crate::io::event_waker::EventWaker;
use crate::io::fork::Generation;
use crate::keeper::{Channel, KeeperClient, KeeperError};
use crate::pool::{
    AcquireRequest, BorrowerInfo, CloseReason, Connector, Holder, LeakGuard, LeaseStatus, Pooled,
    Priority, ReleaseReport, Tags, Transferable,
};
use crate::postgres::config::{PoolMode, Workers};
use crate::postgres::connector::PostgresConnector;
use crate::postgres::error::{Error, Result};
use crate::postgres::physical_connection::PhysicalConnection;
use crate::postgres::session::{Prerequisite, Session};
use crate::postgres::stream::SessionStream;

/// A Python thread or task can pass a connection to another, which then ends an apparent deadlock.
const DEADLOCK_DELAY: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(super) struct LeaseRequest {
    pub timeout: Option<Duration>,
    borrower: BorrowerInfo,
    /// `None` stands for the thread that waits.
    task_id: Option<u64>,
    pub allowed_tags: Tags,
    pub is_continuation: bool,
    /// A guard has failed, so every check is awaited.
    pub is_retrying: bool,
}

impl LeaseRequest {
    pub fn new(options: BorrowOptions) -> Self {
        Self {
            timeout: options.timeout,
            borrower: BorrowerInfo {
                call_site: options.call_site,
                pid: None,
            },
            task_id: options.task_id,
            allowed_tags: Tags::ALL,
            is_continuation: false,
            is_retrying: false,
        }
    }

    /// `None` if the pool neither revokes leases nor serves nested borrows first.
    fn find_owner(&self, pool: &Arc<PostgresPool>) -> Option<Owner> {
        let config = pool.connector.config();
        let is_tracked = config.pool.pool_mode == PoolMode::Transaction
            || (config.workers == Workers::Processes && config.pool.keeper.is_some());
        thread_local!(static THREAD_MARKER: u8 = const { 0 });
        let get_thread_id =
            || THREAD_MARKER.with(|marker| std::ptr::from_ref(marker).addr() as u64);
        is_tracked.then(|| {
            (
                Arc::as_ptr(pool).addr(),
                self.task_id.unwrap_or_else(get_thread_id),
            )
        })
    }

    fn get_priority(&self, pool: &Arc<PostgresPool>) -> Priority {
        Priority {
            is_continuation: self.is_continuation,
            held_count: self.find_owner(pool).map_or(0, revoker::count_held_leases),
            deadlock_delay: match pool.connector.config().workers {
                Workers::Processes => Duration::ZERO,
                Workers::Threads => DEADLOCK_DELAY,
            },
        }
    }
}

/// Returns the waker that revokes this process's leases, if the pool does so.
fn activate_pool(pool: &PostgresPool) -> Result<Option<&'static Arc<EventWaker>>> {
    pool.activate()?;
    if pool.connector.config().pool.pool_mode == PoolMode::Session {
        return Ok(None);
    }
    let waker = revoker::get_waker().map_err(|error| {
        Error::connect(format!("could not set up pool_mode=transaction: {error}"))
    })?;
    PoolExtension::of(pool)
        .keeper
        .iter()
        .for_each(|keeper| keeper.set_revocation_waker(waker));
    Ok(Some(waker))
}

enum LeaseSource {
    Local(
        AcquireRequest<PostgresConnector>,
        Box<Pooled<PostgresConnector>>,
    ),
    Keeper(Box<Channel<PostgresConnector>>, Box<PhysicalConnection>),
}

pub(super) struct Lease {
    pub report: ReleaseReport,
    pool: Arc<PostgresPool>,
    generation: Generation,
    /// `None` once the connection has been parked or rejected.
    source: Option<LeaseSource>,
    /// False during validation, when the connection needs no second reset.
    is_borrowed: bool,
    leak_guard: Option<LeakGuard<PostgresConnector>>,
    registration: Option<Registration>,
    is_revocable: bool,
}

const HAS_SOURCE: &str = "a lease has its connection until it is parked or rejected";

impl Lease {
    fn new(pool: &Arc<PostgresPool>, source: LeaseSource) -> Box<Self> {
        Box::new(Self {
            report: ReleaseReport::default(),
            pool: Arc::clone(pool),
            generation: Generation::current(),
            source: Some(source),
            is_borrowed: false,
            leak_guard: None,
            registration: None,
            is_revocable: false,
        })
    }

    pub async fn acquire(pool: &Arc<PostgresPool>, options: &LeaseRequest) -> Result<Box<Self>> {
        let waker = activate_pool(pool)?;
        let timeout = options
            .timeout
            .unwrap_or(pool.connector.config().pool.borrow_timeout);
        if let Some(keeper) = &PoolExtension::of(pool).keeper {
            match Box::pin(Self::acquire_from_keeper(pool, keeper, timeout, options)).await {
                Err(KeeperError::Unavailable(reason)) => keeper.mark_unavailable(&reason),
                result => return Ok(result?.mark_borrowed(options, waker)),
            }
        }
        let mut request = AcquireRequest::enqueue_with_priority(
            pool,
            options.borrower.clone(),
            options.allowed_tags,
            options.get_priority(pool),
        )?;
        loop {
            let pooled = request.wait(timeout).await?;
            let mut lease = Self::new(pool, LeaseSource::Local(request, pooled));
            let Err(reason) = lease.validate(pool, options).await else {
                return Ok(lease.mark_borrowed(options, waker));
            };
            let Some(LeaseSource::Local(same_request, pooled)) = lease.source.take() else {
                unreachable!("the lease was created with a local source");
            };
            request = same_request;
            request.reject(pooled, reason);
        }
    }

    async fn validate(
        &mut self,
        pool: &PostgresPool,
        options: &LeaseRequest,
    ) -> Result<(), CloseReason> {
        self.session_mut().set_retrying(options.is_retrying);
        pool.connector.validate(self.connection_mut()).await
    }

    async fn acquire_from_keeper(
        pool: &Arc<PostgresPool>,
        keeper: &KeeperClient<PostgresConnector>,
        timeout: Duration,
        options: &LeaseRequest,
    ) -> Result<Box<Self>, KeeperError<PostgresConnector>> {
        let connector = &pool.connector;
        let borrow = || {
            keeper.borrow(
                connector,
                timeout,
                options.borrower.call_site.clone(),
                options.allowed_tags,
                options.get_priority(pool),
            )
        };
        let (channel, mut connection) = borrow().await?;
        let mut channel = Box::new(channel);
        loop {
            let mut lease = Self::new(pool, LeaseSource::Keeper(channel, connection));
            let Err(reason) = lease.validate(pool, options).await else {
                return Ok(lease);
            };
            let Some(LeaseSource::Keeper(same_channel, _)) = lease.source.take() else {
                unreachable!("the lease was created with a keeper source");
            };
            channel = same_channel;
            connection = match channel.reject(connector, reason, timeout).await {
                // Another keeper may have taken over.
                Err(KeeperError::Unavailable(_)) => {
                    let (new_channel, connection) = borrow().await?;
                    *channel = new_channel;
                    connection
                }
                result => result?,
            };
        }
    }

    pub async fn resume(
        pool: &Arc<PostgresPool>,
        token: String,
        options: &LeaseRequest,
    ) -> Result<Box<Self>> {
        let (waker, borrower) = (activate_pool(pool)?, &options.borrower);
        let source = if let Some(keeper) = &PoolExtension::of(pool).keeper {
            let (channel, connection) = keeper
                .resume(&pool.connector, token, borrower.call_site.clone())
                .await?;
            LeaseSource::Keeper(Box::new(channel), connection)
        } else {
            let (request, pooled) = AcquireRequest::resume(pool, &token, borrower.clone())
                .ok_or_else(|| {
                    Error::unknown_token(
                        ", or it was parked by another process. To resume in any worker, run \
                     `rpool keeper` and set the keeper option",
                    )
                })?;
            LeaseSource::Local(request, pooled)
        };
        // From here on a release must roll back, even if the validation does not finish.
        let mut lease = Self::new(pool, source).mark_borrowed(options, waker);
        pool.connector.configure_session(lease.session_mut());
        pool.connector
            .synchronize_catalog(&mut lease.connection_mut().stream.session);
        lease.connection_mut().validate_parked().await?;
        Ok(lease)
    }

    fn mark_borrowed(
        mut self: Box<Self>,
        options: &LeaseRequest,
        waker: Option<&Arc<EventWaker>>,
    ) -> Box<Self> {
        (self.is_borrowed, self.is_revocable) = (true, waker.is_some());
        self.registration = options.find_owner(&self.pool).map(|owner| {
            let shared_status = match &self.source {
                Some(LeaseSource::Keeper(channel, _)) if self.is_revocable => {
                    channel.status.clone()
                }
                _ => None,
            };
            Registration::new(
                owner,
                shared_status.unwrap_or_else(Arc::<LeaseStatus>::default),
            )
        });
        match &mut self.source {
            Some(LeaseSource::Local(request, _)) => {
                request.mark_borrowed(self.registration.as_ref().zip(waker).map(
                    |(registration, waker)| Holder {
                        status: Arc::clone(&registration.slot.status),
                        waker: Arc::clone(waker).into(),
                    },
                ))
            }
            // `leak_warning` then reaches this process's log as well as the keeper's.
            _ => self.leak_guard = LeakGuard::new(&self.pool, &options.borrower),
        }
        self
    }

    /// Where it waits between requests, if the pool may revoke it.
    #[inline]
    pub fn get_slot(&self) -> Option<&Arc<LeaseSlot>> {
        self.registration
            .as_ref()
            .filter(|_| self.is_revocable)
            .map(|registration| &registration.slot)
    }

    #[inline]
    pub fn session(&self) -> &Session {
        &self.connection().stream.session
    }

    #[inline]
    pub fn session_mut(&mut self) -> &mut Session {
        &mut self.stream_mut().session
    }

    #[inline]
    pub fn stream_mut(&mut self) -> &mut SessionStream {
        &mut self.connection_mut().stream
    }

    #[inline]
    pub fn connection(&self) -> &PhysicalConnection {
        match self.source.as_ref().expect(HAS_SOURCE) {
            LeaseSource::Local(_, pooled) => &pooled.resource,
            LeaseSource::Keeper(_, connection) => connection,
        }
    }

    #[inline]
    pub fn connection_mut(&mut self) -> &mut PhysicalConnection {
        self.source.as_mut().expect(HAS_SOURCE).connection_mut()
    }

    /// Starts the session's next request, or a catalog query that precedes it. Fails if the
    /// request must run on another connection.
    #[inline]
    pub fn start_next(&mut self) -> Result<(), MoveCause> {
        let stream = &mut self
            .source
            .as_mut()
            .expect(HAS_SOURCE)
            .connection_mut()
            .stream;
        let (now, mut may_wait_for_catalog) = (Timestamp::now(), true);
        loop {
            let session = &mut stream.session;
            match session.start_next(may_wait_for_catalog, now) {
                Ok(()) => {
                    stream.flush_if_requested();
                    return Ok(());
                }
                Err(Prerequisite::Move(tags)) => return Err(MoveCause::InheritedState(tags)),
                Err(Prerequisite::Retry) => return Err(MoveCause::GuardFailed),
                Err(Prerequisite::Catalog) => {
                    may_wait_for_catalog = false;
                    self.pool.connector.refresh_catalog(session, now);
                }
            }
        }
    }

    /// Closes the idle connections, here and in the keeper, that would block the queued request.
    pub fn evict_conflicting(&mut self) {
        if !self.session().has_queued_database_command() {
            return;
        }
        self.pool.evict_conflicting(self.connection());
        if let Some(LeaseSource::Keeper(channel, _)) = &mut self.source {
            channel.evict_conflicting();
        }
    }

    /// After it succeeds, the lease must only be dropped.
    pub async fn park(&mut self) -> Result<String> {
        let keeper = PoolExtension::of(&self.pool).keeper.as_ref();
        if let Some(LeaseSource::Keeper(channel, connection)) = &mut self.source {
            let mut state = Vec::new();
            self.pool.connector.export_state(connection, &mut state);
            let token = channel.park(state).await?;
            if let (Some(keeper), Some(LeaseSource::Keeper(channel, _))) =
                (keeper, self.source.take())
            {
                keeper.recycle_channel(*channel);
            }
            return Ok(token);
        }
        match self.source.take_if(|_| keeper.is_none()) {
            Some(LeaseSource::Local(request, pooled)) => Ok(request.park(pooled)),
            _ => Err(Error::connect(
                "cannot park: the keeper was down when this connection was borrowed",
            )),
        }
    }

    fn release_to_keeper(
        &self,
        channel: Channel<PostgresConnector>,
        connection: Box<PhysicalConnection>,
    ) {
        let keeper = PoolExtension::of(&self.pool).keeper.as_ref();
        if keeper.is_some_and(|keeper| {
            keeper.release(&self.pool.connector, channel, &connection, self.report)
        }) {
            return;
        }
        let (pool, reason) = (
            Arc::clone(&self.pool),
            self.report.close_reason.unwrap_or(CloseReason::Evicted),
        );
        self.pool
            .executor()
            .spawn(async move { pool.connector.close(*connection, reason, false).await });
    }
}

impl LeaseSource {
    #[inline]
    fn connection_mut(&mut self) -> &mut PhysicalConnection {
        match self {
            Self::Local(_, pooled) => &mut pooled.resource,
            Self::Keeper(_, connection) => connection,
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        // The status is about to describe the next lease of the channel.
        self.registration = None;
        let Some(mut source) = self.source.take() else {
            return;
        };
        if !self.generation.is_current() {
            if let LeaseSource::Keeper(channel, _) = source {
                // Dropping its permit would take a lock of the parent process.
                std::mem::forget(channel);
            }
            return;
        }
        if self.is_borrowed {
            self.pool
                .connector
                .reset(source.connection_mut(), &mut self.report);
        }
        match source {
            LeaseSource::Local(request, pooled) => request.release(pooled, &self.report),
            LeaseSource::Keeper(channel, connection) => {
                self.release_to_keeper(*channel, connection)
            }
        }
    }
}
