//! A pool of any kind of resource, generic over a [`Connector`].

mod acquire;
mod connect;
mod connector;
#[cfg(test)]
pub(crate) mod fake;
mod idle_limit;
mod leak_detector;
mod lease_status;
mod maintenance;
pub mod metrics;
mod names;
mod registry;
mod reservation;
mod revocation;
mod server_limit;
mod shared;
mod state;
pub mod stats;
#[cfg(test)]
mod tests;

pub use self::acquire::{AcquireError, AcquireRequest, Counters, Priority, ReleaseReport};
pub use self::connector::{ConnectErrorKind, Connector, CounterInfo, PoolSpec, Transferable};
pub use self::idle_limit::{IdleLimits, IdlePolicy};
pub use self::leak_detector::{BorrowerInfo, CallSite, LeakGuard};
pub use self::lease_status::{Activity, LeaseStatus};
pub use self::registry::{Registry, RegistryOptions};
pub use self::reservation::Reservation;
pub use self::revocation::{Holder, Possession, RevocableSlot};
pub use self::shared::{Pooled, SharedPool};
pub use self::state::{Limits, Tags};
pub use self::stats::CloseReason;
