//! A prepared statement that shows that no table can have been shadowed, without executing anything.
//!
//! If the search path has only one schema, a new table cannot shadow another unless a schema or the
//! path changes first. The server then analyzes every prepared statement again. The sentinel is
//! valid only under a setting that was in force while it was parsed, so describing it then fails.

use serde::{Deserialize, Serialize};

/// Returns a row if the sentinel can replace the execution of validators.
pub const CONDITION_SQL: &str = "SELECT WHERE pg_catalog.current_setting('transform_null_equals') = 'off' \
    AND pg_catalog.cardinality(pg_catalog.current_schemas(true)) = 2 \
    AND (pg_catalog.current_schemas(true))[1] = 'pg_catalog'";
/// Returns no row.
pub const SETTING_SQL: &str =
    "SELECT WHERE pg_catalog.set_config('transform_null_equals', 'on', true) IS NULL";
pub const SENTINEL_SQL: &str = "SELECT WHERE NULL::pg_catalog.void = NULL /* rpool: fails after a schema has changed, and is retried */";
pub const SENTINEL_ID: u32 = 14;

/// Preparing it costs a round trip, so it waits for this many validations, and twice as many each time.
const MIN_VALIDATION_COUNT: u32 = 8;
const MAX_DOUBLINGS: u8 = 12;

#[derive(Default, Serialize, Deserialize)]
pub struct Sentinel {
    /// The settings under which it is valid.
    settings: Option<[u64; 2]>,
    /// The settings of the last validators that were executed, and their number.
    recent: ([u64; 2], u32),
    attempt_count: u8,
}

impl Sentinel {
    pub fn is_valid_for(&self, settings: [u64; 2]) -> bool {
        self.settings == Some(settings)
    }

    pub fn count_validation(&mut self, settings: [u64; 2]) {
        let count = if self.recent.0 == settings {
            self.recent.1
        } else {
            0
        };
        self.recent = (settings, count.saturating_add(1));
    }

    /// Returns true if it should now be prepared under `settings`.
    pub fn start_preparation(&mut self, settings: [u64; 2]) -> bool {
        let is_due = self.recent.0 == settings
            && self.recent.1 >= MIN_VALIDATION_COUNT << self.attempt_count.min(MAX_DOUBLINGS);
        if is_due {
            (self.settings, self.recent.1) = (None, 0);
            self.attempt_count = self.attempt_count.saturating_add(1);
        }
        is_due
    }

    pub fn mark_valid(&mut self) {
        self.settings = Some(self.recent.0);
    }

    pub fn invalidate(&mut self) {
        self.settings = None;
    }
}
