//! The types that the bindings import: `Pool`, `Connection` and `ObjectPool`.

mod abort_copy;
mod attachment;
mod connection;
mod lease;
mod migration;
pub mod object_pool;
mod password;
mod pool;
mod query_result;
mod quoting;
mod registry;
mod revoker;
mod session_capture;
mod transaction;
mod type_catalog;

pub use self::connection::{Connection, Event, ParkError};
pub use self::password::encrypt_password;
pub use self::pool::{BorrowOptions, Pool};
pub use self::query_result::QueryResult;
pub use self::registry::{all_stats, metrics, shutdown};
pub use self::session_capture::{SessionCapture, SessionSnapshot};
pub use self::transaction::{Submission, Submitted};
pub use self::type_catalog::TypeLoader;
