//! The periodic task that checks idle resources, applies timeouts and maintains `min_size`.

use std::sync::Arc;
use std::time::Duration;

use super::connector::Connector;
use super::shared::{Inner, SharedPool};
use crate::io::clock::Timestamp;
use crate::io::log::Level;
use crate::io::wait;

const MIN_INTERVAL: Duration = Duration::from_millis(10);
const MAX_INTERVAL: Duration = Duration::from_millis(500);
/// After a connect error, how long `min_size` alone causes no new attempt.
const FILL_RETRY_DELAY: Duration = Duration::from_secs(2);
/// How long an empty pool keeps its counters after its last use.
const EMPTY_POOL_TTL: Duration = Duration::from_secs(60);

impl<C: Connector> SharedPool<C> {
    /// Keeps the pool alive until it is empty and unused.
    pub(super) async fn run_maintenance(self: Arc<Self>) {
        let spec = &self.spec;
        let timeouts = [
            spec.limits.idle_timeout,
            spec.limits.park_timeout,
            spec.max_lifetime,
        ];
        let shortest = timeouts.into_iter().chain(spec.leak_warning).min();
        let interval = (shortest.unwrap_or_default() / 4).clamp(MIN_INTERVAL, MAX_INTERVAL);
        loop {
            let (leaks, is_needed) = self.transition(|inner, now| {
                self.maintain_resources(inner, now);
                inner.has_maintenance_task = self.needs_maintenance(inner, now);
                let leaks = spec.leak_warning.map(|limit| {
                    inner
                        .leak_detector
                        .take_new_leaks(C::RESOURCE_NOUN, limit, now)
                });
                (leaks.unwrap_or_default(), inner.has_maintenance_task)
            });
            leaks.iter().for_each(|leak| self.log(Level::Warning, leak));
            self.registry.apply_idle_limits_if_due();
            if !is_needed {
                return;
            }
            wait::sleep(interval).await;
        }
    }

    fn maintain_resources(&self, inner: &mut Inner<C>, now: Timestamp) {
        let mut is_invalidated = false;
        inner.state.close_idle_if(|pooled| {
            let reason = self.connector.inspect(&mut pooled.resource).err()?;
            is_invalidated |= self.connector.invalidates_pool(reason);
            Some(reason)
        });
        if is_invalidated {
            inner.state.clear();
        }
        inner.state.close_expired(now);
        let last_error = inner.last_connect_error.as_ref();
        if last_error.is_none_or(|(_, time)| now - *time >= FILL_RETRY_DELAY) {
            inner.state.fill_to_min_size();
        }
    }

    fn needs_maintenance(&self, inner: &Inner<C>, now: Timestamp) -> bool {
        // An outage empties a pool with `min_size`, which must be refilled afterwards.
        (self.spec.limits.min_size > 0 && inner.state.keeps_idle())
            || inner.state.gauges().size() > 0
            || !inner.leak_detector.is_empty()
            || now - inner.last_used < EMPTY_POOL_TTL
    }
}
