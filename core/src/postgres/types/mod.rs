//! PostgreSQL's data types: built-in OIDs, the catalog of other types, and their formats.
//!
//! A parser returns `None` for malformed input.

pub mod binary;
pub(crate) mod catalog;
pub mod nested;
pub mod oid;
pub mod scalar;
pub mod temporal;

pub use self::catalog::TypeCatalog;
