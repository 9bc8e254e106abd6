//! A limit on the connections to each server, across the pools of a registry.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::connector::Connector;
use super::shared::SharedPool;
use crate::io::{lock, wait};

/// How long to wait for the permit that an eviction frees before evicting again.
const EVICTION_RETRY_DELAY: Duration = Duration::from_millis(50);

pub(super) struct ServerLimit {
    max_connections: usize,
    semaphores: Mutex<HashMap<String, Arc<Semaphore>>>,
}

impl ServerLimit {
    pub fn new(max_connections: usize) -> Self {
        Self {
            max_connections: max_connections.min(Semaphore::MAX_PERMITS),
            semaphores: Mutex::default(),
        }
    }

    pub fn get_semaphore(&self, server: &str) -> Arc<Semaphore> {
        lock(&self.semaphores)
            .entry(server.to_owned())
            .or_insert_with(|| Arc::new(Semaphore::new(self.max_connections)))
            .clone()
    }

    /// Returns `None` once no waiter of `pool` needs the connection.
    pub async fn acquire_permit<C: Connector>(
        &self,
        pool: &SharedPool<C>,
        server: &str,
    ) -> Option<OwnedSemaphorePermit> {
        let mut permit = pin!(self.get_semaphore(server).acquire_owned());
        let mut delay = Duration::ZERO;
        loop {
            if let Some(permit) = wait::timeout(delay, &mut permit).await {
                return permit.ok();
            }
            pool.open_wait_time()?;
            pool.transition(|inner, now| inner.state.mark_server_full(now));
            evict_from_other_pool(pool, server);
            delay = EVICTION_RETRY_DELAY;
        }
    }
}

/// Evicts an idle connection, or else the next one that a busier pool releases, so that none starves.
fn evict_from_other_pool<C: Connector>(pool: &SharedPool<C>, server: &str) {
    let mut others = pool.registry.list_active_pools();
    others.retain(|other| !std::ptr::eq(&**other, pool) && other.uses_server(server));
    others.sort_by_cached_key(|other| other.last_used());
    if others.iter().any(|other| {
        other.transition(|inner, _| {
            inner
                .state
                .evict_for_other_pool(|pooled, _| *pooled.server == *server)
        })
    }) {
        return;
    }
    let borrowed = pool.gauges().borrowed;
    if let Some(busiest) = others.iter().max_by_key(|other| other.gauges().borrowed)
        && (borrowed == 0 || busiest.gauges().borrowed > borrowed + 1)
    {
        busiest.transition(|inner, _| inner.state.evict_next_released());
    }
}
