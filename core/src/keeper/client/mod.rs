//! A process's client for one of the keeper's pools.

mod admin;
mod channel;
mod idle_channels;

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::sync::Semaphore;

pub use self::admin::{fetch_stats, request_all_stats, send_command};
pub use self::channel::{Channel, KeeperError, RESPONSE_TIMEOUT};
use self::channel::{with_response_timeout, with_timeout};
pub use self::idle_channels::IdleChannels;
use self::idle_channels::RemotePool;
pub use super::protocol::Command;
use super::protocol::{
    BorrowRequest, KeeperRequest, KeeperResponse, MAX_STATE_BYTES, ReleaseRequest, ResumeRequest,
    STATE_BUFFER_SIZE,
};
use crate::io::clock::Timestamp;
use crate::io::event_waker::EventWaker;
use crate::io::fork::Generation;
use crate::io::log::{self, Level};
use crate::io::runtime::Executor;
use crate::io::wait;
use crate::pool::stats::Stats;
use crate::pool::{
    AcquireError, CallSite, CloseReason, Priority, ReleaseReport, Tags, Transferable,
};
use crate::postgres::connector::PostgresConnector;
use crate::postgres::error::Error;

/// Each waiter takes a descriptor here and one in the keeper. Further borrowers wait in this process.
const MAX_WAITING_AT_KEEPER: usize = 256;
/// A keeper that is replaced closes its channels, even new ones.
const MAX_CONNECT_ATTEMPTS: usize = 2;

pub struct KeeperClient<C: Transferable> {
    pool: Arc<RemotePool>,
    generation: Generation,
    executor: Executor,
    idle_channels: Arc<IdleChannels<C>>,
    channel_permits: Arc<Semaphore>,
    is_unavailable: AtomicBool,
    /// Set if its leases are revocable.
    revocation_waker: OnceLock<Arc<EventWaker>>,
}

impl<C: Transferable> KeeperClient<C> {
    pub fn new(
        path: PathBuf,
        config: &C::Config,
        max_size: usize,
        executor: Executor,
        idle_channels: Arc<IdleChannels<C>>,
    ) -> Self {
        let max_channels = max_size.saturating_add(MAX_WAITING_AT_KEEPER);
        Self {
            pool: Arc::new(RemotePool {
                path,
                serialized_config: postcard::to_vec(config)
                    .expect("a configuration is serializable"),
            }),
            generation: Generation::current(),
            executor,
            idle_channels,
            channel_permits: Arc::new(Semaphore::new(max_channels.min(Semaphore::MAX_PERMITS))),
            is_unavailable: AtomicBool::new(false),
            revocation_waker: OnceLock::new(),
        }
    }

    /// Makes its leases revocable. The keeper wakes `waker` after it has marked one as requested.
    pub fn set_revocation_waker(&self, waker: &Arc<EventWaker>) {
        self.revocation_waker.get_or_init(|| Arc::clone(waker));
    }

    pub fn path(&self) -> &Path {
        &self.pool.path
    }

    /// Logs once for each outage.
    pub fn mark_unavailable(&self, reason: &str) {
        if !self.is_unavailable.swap(true, Ordering::Relaxed) {
            let path = self.path().display();
            let message =
                format!("the keeper at {path} is unavailable ({reason}); connecting directly");
            log::write(Level::Warning, message);
        }
    }

    fn mark_available(&self) {
        if self.is_unavailable.load(Ordering::Relaxed)
            && self.is_unavailable.swap(false, Ordering::Relaxed)
        {
            let path = self.path().display();
            log::write(
                Level::Info,
                format!("the keeper at {path} is available again"),
            );
        }
    }

    pub fn recycle_channel(&self, mut channel: Channel<C>) {
        channel.permit = None;
        if channel.is_reusable() {
            self.idle_channels.insert(&self.pool, channel);
        }
    }

    /// Uses an idle channel, or a new one if there is none or its keeper has exited or been replaced.
    async fn send_request(
        &self,
        request: &KeeperRequest,
    ) -> Result<(Channel<C>, KeeperResponse<C::Error>), KeeperError<C>> {
        let mut own = self.idle_channels.take_own(&self.pool);
        let mut connect_count = 0;
        let mut other = own
            .is_none()
            .then(|| self.idle_channels.take_other(self.path()))
            .flatten();
        loop {
            let has_selected_pool = own.is_some();
            let mut channel = match own.take().or_else(|| other.take()) {
                Some(channel) => channel,
                None => {
                    connect_count += 1;
                    Channel::connect(self.path(), false).await?
                }
            };
            if !has_selected_pool {
                // After an error, the request below fails too.
                let _ = channel
                    .send_message(&KeeperRequest::UsePool(self.pool.serialized_config.clone()));
            }
            let send = async {
                if let Some(waker) = self.revocation_waker.get() {
                    channel.share_status(waker).await?;
                }
                channel.send_request(request).await
            };
            match send.await {
                Ok(response) => return Ok((channel, response)),
                Err(KeeperError::Unavailable(_)) if connect_count < MAX_CONNECT_ATTEMPTS => {}
                Err(error) => {
                    self.recycle_channel(channel);
                    return Err(error);
                }
            }
        }
    }

    async fn request_connection(
        &self,
        connector: &C,
        request: KeeperRequest,
        deadline: Option<Timestamp>,
    ) -> Result<(Channel<C>, Box<C::Resource>), KeeperError<C>> {
        let (mut channel, response) = self.send_request(&request).await?;
        channel.borrow_deadline = deadline;
        let resource = channel.import_connection(connector, response).await?;
        self.mark_available();
        Ok((channel, resource))
    }

    pub async fn borrow(
        &self,
        connector: &C,
        timeout: Duration,
        call_site: Option<CallSite>,
        allowed_tags: Tags,
        priority: Priority,
    ) -> Result<(Channel<C>, Box<C::Resource>), KeeperError<C>> {
        let deadline = Timestamp::now() + timeout;
        let permit = Arc::clone(&self.channel_permits).acquire_owned();
        let Some(Ok(permit)) = wait::timeout(timeout, permit).await else {
            return Err(KeeperError::Acquire(AcquireError::Timeout(format!(
                "borrow_timeout={:.3} s expired: over {MAX_WAITING_AT_KEEPER} borrowers of this \
                 process were waiting for the keeper",
                timeout.as_secs_f64(),
            ))));
        };
        let timeout = deadline - Timestamp::now();
        let request = KeeperRequest::Borrow(BorrowRequest {
            timeout,
            call_site,
            allowed_tags,
            priority,
            is_revocable: self.revocation_waker.get().is_some(),
        });
        let (mut channel, resource) = with_response_timeout(
            timeout,
            self.request_connection(connector, request, Some(deadline)),
        )
        .await?;
        channel.permit = Some(permit);
        Ok((channel, resource))
    }

    pub async fn resume(
        &self,
        connector: &C,
        token: String,
        call_site: Option<CallSite>,
    ) -> Result<(Channel<C>, Box<C::Resource>), KeeperError<C>> {
        let request = KeeperRequest::Resume(ResumeRequest {
            token,
            call_site,
            is_revocable: self.revocation_waker.get().is_some(),
        });
        with_response_timeout(
            Duration::ZERO,
            self.request_connection(connector, request, None),
        )
        .await
    }

    /// Ends a lease without waiting. Returns false if the keeper is unreachable, in which case the
    /// caller must close the resource.
    pub fn release(
        &self,
        connector: &C,
        mut channel: Channel<C>,
        resource: &C::Resource,
        mut report: ReleaseReport,
    ) -> bool {
        let mut state = Vec::new();
        if report.close_reason.is_none() {
            state.reserve(STATE_BUFFER_SIZE);
            connector.export_state(resource, &mut state);
        }
        if state.len() > MAX_STATE_BYTES {
            (state, report.close_reason) = (Vec::new(), Some(CloseReason::Discarded));
        }
        if channel
            .send_message(&KeeperRequest::Release(ReleaseRequest { state, report }))
            .is_err()
        {
            return false;
        }
        if channel.is_reusable() {
            self.recycle_channel(channel);
        } else {
            self.executor.spawn(async move {
                let flush = async { Ok(channel.flush_all().await?) };
                let _ = with_response_timeout::<C, _>(Duration::ZERO, flush).await;
            });
        }
        true
    }

    /// Returns `None` if the keeper is unavailable, and an error if it does not respond.
    async fn call(
        &self,
        request: KeeperRequest,
        timeout: Duration,
    ) -> Result<Option<KeeperResponse<C::Error>>, KeeperError<C>> {
        match with_timeout(timeout, self.send_request(&request)).await {
            Ok((channel, response)) => {
                self.recycle_channel(channel);
                Ok(Some(response))
            }
            Err(KeeperError::Unavailable(_)) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Returns `None` if the keeper is unavailable.
    pub async fn fetch_stats(&self, timeout: Duration) -> Result<Option<Stats>, KeeperError<C>> {
        Ok(match self.call(KeeperRequest::GetStats, timeout).await? {
            Some(KeeperResponse::Stats(mut stats)) => stats.pop(),
            _ => None,
        })
    }

    pub async fn clear(&self) -> Result<(), KeeperError<C>> {
        self.call(KeeperRequest::Clear, RESPONSE_TIMEOUT)
            .await
            .map(drop)
    }
}

impl<C: Transferable> Drop for KeeperClient<C> {
    fn drop(&mut self) {
        while self.generation.is_current() && self.idle_channels.take_own(&self.pool).is_some() {}
    }
}

impl From<KeeperError<PostgresConnector>> for Error {
    fn from(error: KeeperError<PostgresConnector>) -> Self {
        match error {
            KeeperError::Unavailable(reason) => {
                Self::connect(format!("the keeper is down: {reason}"))
            }
            KeeperError::Refused(message) => Self::connect(message),
            KeeperError::UnknownToken => Self::unknown_token(""),
            KeeperError::Acquire(error) => error.into(),
        }
    }
}
