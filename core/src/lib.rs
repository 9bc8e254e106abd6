//! The core of rpool: everything that depends on neither PHP nor Python.
//!
//! Imports point one way: `client` → `keeper` → `postgres` → `pool` → `io`. The names below are for
//! the bindings; code in this crate imports from the layer that defines a name.

mod bounded_cache;
mod client;
mod io;
pub mod keeper;
mod pool;
pub mod postgres;
#[cfg(test)]
mod testing;

pub use bounded_cache::BoundedCache;
pub use client::{BorrowOptions, Connection, Event, ParkError, Pool, QueryResult};
pub use client::{SessionCapture, SessionSnapshot, Submission, Submitted, TypeLoader};
pub use client::{all_stats, encrypt_password, metrics, object_pool, shutdown};
pub use io::busy_poll::poll_until_ready;
pub use io::fork::Generation;
pub use io::wait::{Interest, Step, WakeReason};
pub use io::{clock, log, wait};
pub use pool::stats::{Stat, Stats};
pub use pool::{CallSite, metrics, stats};
pub use postgres::cancel_handle::CancelHandle;
pub use postgres::config::{Config, PasswordFunction, PoolOptions, Source, Workers};
pub use postgres::connect::Endpoint;
pub use postgres::diagnostic::Diagnostic;
pub use postgres::error::{Error, Result};
pub use postgres::error_format::{ContextVisibility, MessageFormat, Verbosity};
pub use postgres::protocol::{
    Column, Columns, CommandTag, CopyFormat, Notification, Params, Row, RowStore, Rows,
};
pub use postgres::request::{Query, Request};
pub use postgres::session::{SettingsLog, TransactionStatus};
pub use postgres::sql::Sql;
pub use postgres::{config, connect, encoding, lexer, quote, session, types};
