//! References to database objects, as hashes of their names.
//!
//! Schemas and letter case are ignored. Names that collide only merge their effects.

use serde::{Deserialize, Serialize};

/// PostgreSQL truncates longer identifiers, at a character boundary.
pub const MAX_NAME_BYTES: usize = 63;

/// How a name is used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Usage {
    /// As a function or an operator.
    Call,
    Read,
    Write,
    /// As the type of a cast.
    Cast,
    /// As a relation or a column that DDL creates, drops, renames or gives another type.
    Redefine,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Reference(u64);

impl Reference {
    /// The code that any statement can run implicitly: casts, comparisons and domain constraints.
    pub const IMPLICIT: Self = Self(1);
    /// The event triggers on DDL.
    pub const DDL_TRIGGERS: Self = Self(2);
    pub const LOGIN_TRIGGERS: Self = Self(3);
    /// Stands for a name that dynamic SQL computes.
    pub(super) const COMPUTED_NAME: &[u8] = b"rpool_computed_name";
    /// Stands for all non-ASCII names where their bytes depend on an encoding.
    pub(super) const NON_ASCII_NAME: &[u8] = b"\xff";

    /// `is_exact` says that `name` and the server's names are both in UTF-8.
    pub(super) fn new(name: &[u8], usage: Usage, is_exact: bool) -> Self {
        let mut end = name.len().min(MAX_NAME_BYTES);
        if !is_exact && !name[..end].is_ascii() {
            return Self::new(Self::NON_ASCII_NAME, usage, true);
        }
        while end > 0 && name.get(end).is_some_and(|byte| byte & 0xc0 == 0x80) {
            end -= 1;
        }
        // FNV-1a: the value must be equal in every process and build.
        let bytes = name[..end]
            .iter()
            .map(u8::to_ascii_lowercase)
            .chain([usage as u8]);
        Self(bytes.fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
            (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
        }))
    }
}

/// The column of a `table.column%type`. Each name has only its ASCII letters, digits and underscores,
/// in lowercase, so that it needs no escaping and has the same bytes in every encoding.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct CopiedColumn {
    pub table: String,
    pub column: String,
}

impl CopiedColumn {
    /// The names are lowercase.
    pub(super) fn new(table: &[u8], column: &[u8]) -> Self {
        let [table, column] = [table, column].map(|name| {
            let bytes = name.iter().take(MAX_NAME_BYTES);
            bytes
                .filter(|&&byte| byte.is_ascii_alphanumeric() || byte == b'_')
                .map(|&byte| char::from(byte))
                .collect()
        });
        Self { table, column }
    }
}
