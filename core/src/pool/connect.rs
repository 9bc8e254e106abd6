//! Opening a resource. The attempt belongs to the pool, and outlives the request that caused it.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::OwnedSemaphorePermit;

use super::acquire::AcquireError;
use super::connector::{ConnectErrorKind, Connector};
use super::shared::{Pooled, SharedPool};
use super::state::Epoch;
use super::stats::CloseReason;
use crate::io::clock::Timestamp;
use crate::io::log::Level;
use crate::io::{new_rng, wait};

const INITIAL_BACKOFF: Duration = Duration::from_millis(10);
const MAX_BACKOFF: Duration = Duration::from_millis(500);
/// Up to this fraction of `max_lifetime` is subtracted, so that resources do not expire together.
const LIFETIME_JITTER: f64 = 0.2;
/// Its socket, the two ends of a TLS relay, and one for a cancel request or a certificate file.
const DESCRIPTORS_PER_RESOURCE: u32 = 4;
const MAX_RECORDED_SERVERS: usize = 16;

/// The error for the first waiter, or `None` if no waiter needs the resource.
type OpenError<C> = Option<AcquireError<<C as Connector>::Error>>;

impl<C: Connector> SharedPool<C> {
    pub(super) async fn open_resource(self: Arc<Self>, epoch: Epoch) {
        self.registry.mark_active(&self);
        self.registry.apply_idle_limits();
        let pooled = match self.open_within_limits().await {
            Ok(pooled) => Box::new(pooled),
            Err(error) => return self.transition(|inner, now| inner.state.abort_open(error, now)),
        };
        self.log(
            Level::Debug,
            format!("opened {}", self.connector.describe(&pooled.resource)),
        );
        let lifetime = self
            .spec
            .max_lifetime
            .mul_f64(1.0 - LIFETIME_JITTER * new_rng().f64());
        self.transition(|inner, now| inner.state.finish_open(pooled, epoch, lifetime, now));
    }

    async fn open_within_limits(&self) -> Result<Pooled<C>, OpenError<C>> {
        let expected_server = match self.registry.server_limit {
            Some(_) => self.predict_server().await,
            None => Arc::default(),
        };
        let mut server_permit = self.acquire_server_permit(&expected_server).await?;
        let descriptor_permit = self
            .registry
            .reserve_descriptors(DESCRIPTORS_PER_RESOURCE)
            .map_err(|error| AcquireError::Executor(error.to_string()))?;
        let resource = self.connect_with_retries().await?;
        let server: Arc<str> = self.connector.get_server(&resource).into();
        self.transition(|inner, _| {
            inner.servers.retain(|other| *other != server);
            inner.servers.insert(0, Arc::clone(&server));
            inner.servers.truncate(MAX_RECORDED_SERVERS);
        });
        if server != expected_server {
            drop(server_permit);
            server_permit = match self.acquire_server_permit(&server).await {
                Ok(permit) => permit,
                Err(error) => {
                    self.connector
                        .close(resource, CloseReason::Evicted, false)
                        .await;
                    return Err(error);
                }
            };
        }
        Ok(Pooled {
            resource,
            server_permit,
            descriptor_permit,
            server,
        })
    }

    /// With several addresses, the server is only known after the login.
    async fn predict_server(&self) -> Arc<str> {
        match self.get_last_server() {
            Some(server) => server,
            None => {
                let servers = self.connector.resolve_servers().await;
                servers.into_iter().next().unwrap_or_default().into()
            }
        }
    }

    async fn acquire_server_permit(
        &self,
        server: &str,
    ) -> Result<Option<OwnedSemaphorePermit>, OpenError<C>> {
        match &self.registry.server_limit {
            Some(limit) => Ok(Some(limit.acquire_permit(self, server).await.ok_or(None)?)),
            None => Ok(None),
        }
    }

    async fn connect_with_retries(&self) -> Result<C::Resource, OpenError<C>> {
        let mut backoff = INITIAL_BACKOFF;
        loop {
            let error = match self.connect_once().await {
                Ok(resource) => return Ok(resource),
                Err(error) => error,
            };
            match self.connector.classify_connect_error(&error) {
                ConnectErrorKind::Permanent => return Err(Some(AcquireError::Connect(error))),
                ConnectErrorKind::Transient => {}
                ConnectErrorKind::ServerFull => {
                    self.transition(|inner, now| inner.state.mark_server_full(now));
                    let servers = self.connector.resolve_servers().await;
                    self.registry.evict_idle(|other| {
                        !std::ptr::eq(other, self)
                            && servers.iter().any(|server| other.uses_server(server))
                    });
                }
            }
            wait::sleep(backoff.mul_f64(0.5 + new_rng().f64() / 2.0)).await;
            backoff = (backoff * 2).min(MAX_BACKOFF);
            // Without `connect_timeout`, the borrower's timeout ends the wait and quotes `error`.
            let wait_time = self.open_wait_time().ok_or(None)?;
            if self
                .spec
                .connect_timeout
                .is_some_and(|timeout| wait_time >= timeout)
            {
                return Err(Some(AcquireError::Connect(error)));
            }
        }
    }

    pub(super) fn open_wait_time(&self) -> Option<Duration> {
        self.read(|inner| inner.state.open_wait_time(Timestamp::now()))
    }

    async fn connect_once(&self) -> Result<C::Resource, C::Error> {
        let started = Timestamp::now();
        let result = self.connector.connect().await;
        let is_first_error = self.transition(|inner, now| match &result {
            Ok(_) => {
                inner.counters.opened += 1;
                inner.counters.connect_time.record(now - started);
                inner.last_connect_error = None;
                false
            }
            Err(error) => {
                inner.counters.connect_failures += 1;
                inner
                    .last_connect_error
                    .replace((error.clone(), now))
                    .is_none()
            }
        });
        if let (true, Err(error)) = (is_first_error, &result) {
            self.log(Level::Info, error.to_string());
        }
        result
    }
}
