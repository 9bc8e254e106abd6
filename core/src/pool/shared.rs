//! A [`PoolState`] behind a lock, with the tasks that perform its actions.

use std::any::Any;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use tokio::sync::OwnedSemaphorePermit;

use super::acquire::AcquireError;
use super::connector::{Connector, PoolSpec, Transferable};
use super::idle_limit::IdlePolicy;
use super::leak_detector::LeakDetector;
use super::registry::Registry;
use super::revocation::Holders;
use super::state::{Action, PoolState};
use super::stats::{CloseReason, Counter, PoolCounters, PoolGauges, Stats};
use crate::io::clock::Timestamp;
use crate::io::fork::Generation;
use crate::io::lock;
use crate::io::log::{self, Level};
use crate::io::runtime::Executor;

/// A resource that belongs to a pool.
pub struct Pooled<C: Connector> {
    pub resource: C::Resource,
    /// Its slot under the per-server connection limit.
    pub(super) server_permit: Option<OwnedSemaphorePermit>,
    pub(super) descriptor_permit: Option<OwnedSemaphorePermit>,
    pub(super) server: Arc<str>,
}

pub struct SharedPool<C: Connector> {
    pub connector: C,
    /// `spec.label`, made unique in the registry.
    pub name: String,
    name_number: usize,
    pub(super) spec: PoolSpec,
    pub(super) registry: Arc<Registry<C>>,
    pub(super) this: Weak<Self>,
    pub(super) generation: Generation,
    extension: OnceLock<Box<dyn Any + Send + Sync>>,
    /// Nothing blocks, wakes a task or takes the registry's lock while this is held.
    inner: Mutex<Inner<C>>,
}

pub(super) struct Inner<C: Connector> {
    pub state: PoolState<Box<Pooled<C>>, AcquireError<C::Error>>,
    /// The servers of the latest resources that were opened, most recent first.
    pub servers: Vec<Arc<str>>,
    pub last_used: Timestamp,
    pub leak_detector: LeakDetector,
    pub holders: Holders,
    pub counters: PoolCounters,
    pub last_connect_error: Option<(C::Error, Timestamp)>,
    pub has_maintenance_task: bool,
}

impl<C: Connector> SharedPool<C> {
    pub(super) fn new(connector: C, spec: PoolSpec, registry: Arc<Registry<C>>) -> Arc<Self> {
        let (name, name_number) = lock(&registry.names).allocate_name(&spec.label);
        let reasons = CloseReason::BUILTIN_NAMES.iter().chain(C::CLOSE_REASONS);
        let counters = PoolCounters {
            retired: reasons.map(|&name| (name.into(), 0)).collect(),
            custom: C::COUNTERS.iter().map(Counter::new).collect(),
            ..PoolCounters::default()
        };
        let inner = Inner {
            state: PoolState::new(spec.limits),
            servers: Vec::new(),
            last_used: Timestamp::default(),
            leak_detector: LeakDetector::default(),
            holders: Holders::default(),
            counters,
            last_connect_error: None,
            has_maintenance_task: false,
        };
        Arc::new_cyclic(|this| Self {
            connector,
            name,
            name_number,
            spec,
            registry,
            this: this.clone(),
            generation: Generation::current(),
            extension: OnceLock::new(),
            inner: Mutex::new(inner),
        })
    }

    pub(super) fn to_arc(&self) -> Arc<Self> {
        self.this
            .upgrade()
            .expect("a pool is only created in an Arc")
    }

    /// A higher layer's data, which lives as long as the pool. Every call must use the same `T`.
    pub fn extension<T: Any + Send + Sync>(&self, create: impl FnOnce() -> T) -> &T {
        let extension = self.extension.get_or_init(|| Box::new(create()));
        extension
            .downcast_ref()
            .expect("a pool has one type of extension")
    }

    pub fn executor(&self) -> &Executor {
        &self.registry.options.executor
    }

    pub(super) fn read<T>(&self, callback: impl FnOnce(&Inner<C>) -> T) -> T {
        callback(&lock(&self.inner))
    }

    /// Runs `callback` under the lock, then performs the resulting actions without it.
    pub(super) fn transition<T>(&self, callback: impl FnOnce(&mut Inner<C>, Timestamp) -> T) -> T {
        let mut inner = lock(&self.inner);
        let value = callback(&mut inner, Timestamp::now());
        let actions = inner.state.take_actions();
        for action in &actions {
            // The index of a custom reason can come from another process.
            if let Action::Close(_, reason) = action
                && let Some((_, count)) = inner.counters.retired.get_mut(reason.index())
            {
                *count += 1;
            }
        }
        let starts_revocations = !inner.holders.by_id.is_empty()
            && inner.state.has_demand()
            && !std::mem::replace(&mut inner.holders.has_task, true);
        drop(inner);
        if starts_revocations {
            self.executor().spawn(self.to_arc().run_revocations());
        }
        for action in actions {
            match action {
                Action::Wake(waker) => waker.wake(),
                Action::Open(epoch) => self.executor().spawn(self.to_arc().open_resource(epoch)),
                Action::Close(pooled, reason) => {
                    self.executor()
                        .spawn(self.to_arc().close_resource(pooled, reason));
                }
            }
        }
        value
    }

    async fn close_resource(self: Arc<Self>, pooled: Box<Pooled<C>>, reason: CloseReason) {
        if reason == CloseReason::ParkTimeout {
            self.log(
                Level::Warning,
                "park_timeout expired: a parked transaction was rolled back",
            );
        } else {
            let description = self.connector.describe(&pooled.resource);
            self.log(
                Level::Debug,
                format!("retiring {description}: {}", reason.name::<C>()),
            );
        }
        let Pooled {
            resource,
            server_permit,
            descriptor_permit,
            ..
        } = *pooled;
        self.connector
            .close(resource, reason, self.registry.is_exiting())
            .await;
        drop((server_permit, descriptor_permit));
        self.transition(|inner, now| inner.state.finish_close(now));
    }

    pub fn log(&self, level: Level, message: impl AsRef<str>) {
        log::write(level, format!("pool {}: {}", self.name, message.as_ref()));
    }

    /// Marks the pool as in use: it gets a maintenance task, and may keep idle resources.
    pub fn activate(&self) -> Result<(), AcquireError<C::Error>> {
        self.executor()
            .start()
            .map_err(|error| AcquireError::Executor(error.to_string()))?;
        let (had_maintenance_task, keeps_idle) = self.transition(|inner, now| {
            inner.last_used = now;
            inner.state.resume_fill();
            (
                std::mem::replace(&mut inner.has_maintenance_task, true),
                inner.state.keeps_idle(),
            )
        });
        if !keeps_idle && !matches!(self.spec.idle_policy, IdlePolicy::KeepNone) {
            self.set_keeps_idle(true);
        }
        if !had_maintenance_task {
            self.executor().spawn(self.to_arc().run_maintenance());
        }
        Ok(())
    }

    /// Closes the idle resources now, and all others when they are released.
    pub fn clear(&self) {
        self.transition(|inner, _| inner.state.clear());
    }

    /// Clears the pool, which then keeps no idle resource until it is activated again.
    pub fn drain(&self) {
        self.transition(|inner, now| {
            inner.state.clear();
            inner.state.set_keeps_idle(false, now);
            inner.last_used = Timestamp::default();
        });
    }

    pub(super) fn set_keeps_idle(&self, keeps_idle: bool) {
        self.transition(|inner, now| inner.state.set_keeps_idle(keeps_idle, now));
    }

    /// The pool's own resources, and those that a [`super::Reservation`] stands for.
    pub fn count_used_slots(&self) -> usize {
        self.read(|inner| inner.state.count_used_slots())
    }

    pub fn get_last_server(&self) -> Option<Arc<str>> {
        self.read(|inner| inner.servers.first().cloned())
    }

    /// Closes the parked resources, which rolls back their transactions.
    pub fn close_parked(&self) {
        self.transition(|inner, _| inner.state.expire_parked(Timestamp(u64::MAX)));
    }

    pub fn uses_server(&self, server: &str) -> bool {
        self.read(|inner| inner.servers.iter().any(|used| **used == *server))
    }

    pub(super) fn last_used(&self) -> Timestamp {
        self.read(|inner| inner.last_used)
    }

    pub fn gauges(&self) -> PoolGauges {
        self.read(|inner| inner.state.gauges())
    }

    pub fn stats(&self) -> Stats {
        let mut stats = self.read(|inner| Stats {
            name: self.name.clone(),
            min_size: self.spec.limits.min_size,
            max_size: self.spec.limits.max_size,
            gauges: inner.state.gauges(),
            pinned: inner
                .holders
                .count_pinned(C::PIN_REASONS)
                .map(|(reason, count)| (reason.into(), count))
                .collect(),
            counters: inner.counters.clone(),
        });
        stats
            .counters
            .add_custom(self.connector.get_unreported_counters());
        stats
    }
}

impl<C: Transferable> SharedPool<C> {
    /// Closes other pools' idle resources that can block an exclusive operation on `resource`.
    pub fn evict_conflicting(&self, resource: &C::Resource) {
        let server = self.connector.get_server(resource);
        self.registry.evict_idle(|other| {
            other.uses_server(&server) && other.connector.conflicts_with(&self.connector)
        });
    }
}

impl<C: Connector> Drop for SharedPool<C> {
    fn drop(&mut self) {
        if self.generation.is_current() {
            lock(&self.registry.names).free_name(&self.spec.label, &self.name, self.name_number);
        }
    }
}
