//! The life cycle of a pooled resource, which a protocol implements.

use std::fmt::Display;
use std::hash::Hash;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::acquire::{Counters, ReleaseReport};
use super::idle_limit::IdlePolicy;
use super::state::{Limits, Tags};
use super::stats::CloseReason;
use crate::io::transport::{Socket, Transport};

/// The settings that the pool reads from a connector.
#[derive(Clone, Debug)]
pub struct PoolSpec {
    /// Names the pool in logs and metrics.
    pub label: String,
    pub limits: Limits,
    pub max_lifetime: Duration,
    pub leak_warning: Option<Duration>,
    /// How long transient connect errors are retried. `None` retries while a borrower waits.
    pub connect_timeout: Option<Duration>,
    pub idle_policy: IdlePolicy,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConnectErrorKind {
    /// Reported to the first waiter.
    Permanent,
    /// Retried with backoff.
    Transient,
    /// The server has no free slot: retried after closing other pools' idle resources on it.
    ServerFull,
}

/// Describes one of [`ReleaseReport::counters`].
pub struct CounterInfo {
    /// The key in `stats()`.
    pub name: &'static str,
    pub metric: &'static str,
    pub help: &'static str,
}

/// Creates, checks and closes the resources of one pool. Its futures wait through `io::wait`.
pub trait Connector: Send + Sync + Sized + 'static {
    /// The registry has one pool for each distinct value.
    type Config: Eq + Hash + Send + Sync;
    type Resource: Send + 'static;
    type Error: Clone + Display + Send + 'static;

    /// What timeout errors and leak warnings call a resource.
    const RESOURCE_NOUN: &'static str = "connection";
    /// The names of the [`CloseReason::Custom`] values, by index.
    const CLOSE_REASONS: &'static [&'static str] = &[];
    const COUNTERS: &'static [CounterInfo] = &[];
    /// The names of the [`super::Activity::Pinned`] values, by index.
    const PIN_REASONS: &'static [&'static str] = &[];

    fn new(config: Arc<Self::Config>) -> Self;

    fn spec(&self) -> PoolSpec;

    fn connect(&self) -> impl Future<Output = Result<Self::Resource, Self::Error>> + Send;

    /// The servers that `connect` may reach, in order, as [`Self::get_server`] names them.
    fn resolve_servers(&self) -> impl Future<Output = Vec<String>> + Send {
        async { vec![String::new()] }
    }

    /// Identifies the resource's server, however the configuration spells it.
    fn get_server(&self, _resource: &Self::Resource) -> String {
        String::new()
    }

    fn classify_connect_error(&self, error: &Self::Error) -> ConnectErrorKind;

    /// Checks a resource before a borrower receives it.
    fn validate(
        &self,
        resource: &mut Self::Resource,
    ) -> impl Future<Output = Result<(), CloseReason>> + Send;

    /// Checks an idle resource without blocking. The pool's lock is held.
    fn inspect(&self, resource: &mut Self::Resource) -> Result<(), CloseReason>;

    /// Starts to undo a borrower's changes without blocking, or sets `report.close_reason`.
    fn reset(&self, resource: &mut Self::Resource, report: &mut ReleaseReport);

    /// Cancels any running operation, and completes when the server has freed the resource.
    /// With `is_exiting`, no borrower needs the slot, so it should complete as early as it can.
    fn close(
        &self,
        resource: Self::Resource,
        reason: CloseReason,
        is_exiting: bool,
    ) -> impl Future<Output = ()> + Send;

    /// Whether a resource that fails a check with `reason` shows that all others are outdated.
    fn invalidates_pool(&self, _reason: CloseReason) -> bool {
        false
    }

    /// State that the resource retains across resets, which a borrower can ask to avoid.
    fn tags(&self, _resource: &Self::Resource) -> Tags {
        Tags::NONE
    }

    /// Increments of [`Self::COUNTERS`] that no [`ReleaseReport`] has included yet.
    fn get_unreported_counters(&self) -> Counters {
        Counters::default()
    }

    /// Names the resource in debug logs.
    fn describe(&self, resource: &Self::Resource) -> String;
}

/// A connector whose resources another process can use, given a descriptor and serialized state.
pub trait Transferable:
    Connector<Config: Serialize + DeserializeOwned, Error: Serialize + DeserializeOwned>
{
    /// Changes with the serialized form of the configuration, the errors or the exported state.
    const FORMAT_VERSION: u32;

    /// The configuration that the owning process uses for a borrowing process's `config`.
    fn to_owner_config(config: Self::Config) -> Self::Config;

    fn transport(resource: &mut Self::Resource) -> &mut Transport;

    fn descriptor(resource: &Self::Resource) -> BorrowedFd<'_>;

    /// Runs in the owning process before each [`Self::export_state`] for a new borrower.
    fn prepare_export(
        &self,
        resource: &mut Self::Resource,
    ) -> impl Future<Output = Result<(), CloseReason>> + Send;

    fn export_state(&self, resource: &Self::Resource, output: &mut Vec<u8>);

    /// Creates the borrowing process's copy of a resource.
    fn import_resource(&self, socket: Socket, state: &[u8]) -> io::Result<Self::Resource>;

    /// Updates the owning process's resource with the state that its borrower returned.
    fn import_state(&self, resource: &mut Self::Resource, state: &[u8]) -> io::Result<()>;

    /// Whether an imported resource refers to pool-wide data that this process does not have.
    fn needs_shared_state(&self, resource: &Self::Resource) -> bool;

    fn export_shared_state(&self, resource: &Self::Resource) -> Vec<u8>;

    fn import_shared_state(&self, resource: &Self::Resource, state: &[u8]) -> io::Result<()>;

    /// Whether this pool's idle resources can block an exclusive operation of a pool with `other`.
    fn conflicts_with(&self, other: &Self) -> bool;
}
