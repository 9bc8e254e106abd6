//! The effects that SQL can have on its session.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::test_switch::is_disabled_for_test;

/// Past this many names in one list, the list is replaced by its worst case.
const MAX_SETTING_NAMES: usize = 32;
const MAX_SETTING_NAME_BYTES: usize = 200;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Flags(u32);

bitflags::bitflags! {
    impl Flags: u32 {
        /// Writes or locks rows, or has another effect that lasts until the transaction ends.
        const WRITES = 1;
        const ADVANCES_SEQUENCE = 1 << 1;
        /// Takes a session advisory lock.
        const HOLDS_LOCK = 1 << 2;
        /// SQL-level PREPARE or DEALLOCATE.
        const PREPARES = 1 << 3;
        const USES_TEMP_SCHEMA = 1 << 4;
        /// Changes, to a value that rpool cannot see, a setting that can affect parsing.
        const HIDES_PARSE_SETTING = 1 << 5;
        /// The same for any other setting.
        const HIDES_OTHER_SETTING = 1 << 6;
        const UNRESETTABLE = 1 << 7;
        /// Runs a function whose plans outlive the reset and depend on settings or the role.
        const RUNS_PLANS = 1 << 8;
        /// Can store a setting, the role, a table's data or the time in a plan.
        const FOLDS_STATE = 1 << 9;
        /// Reads a table, the clock or a random number.
        const READS_DATA = 1 << 10;
        /// Reads a setting, the role or another property of the session.
        const READS_SESSION = 1 << 11;
        /// Reads a custom setting whose name is computed.
        const READS_ANY_CUSTOM_SETTING = 1 << 12;
        /// Behaves differently once the session has had a temporary object.
        const OBSERVES_TEMP_SCHEMA = 1 << 13;
        /// Depends on something that the validation of a cached statement does not cover.
        const UNCACHEABLE = 1 << 14;
        /// DDL that affects only the columns or the existence of relations.
        const CHANGES_RELATIONS = 1 << 15;
        /// Any other DDL.
        const CHANGES_CATALOG = 1 << 16;
        /// Calls a function that is not known to be built in. It matters only without a catalog.
        const CALLS_UNKNOWN_FUNCTION = 1 << 17;

        const OBSERVES_BACKEND_PID = 1 << 18;
        /// Reads the transaction's start time.
        const READS_START_TIME = 1 << 19;
        /// Runs a PL/pgSQL function, whose variables keep their types for the life of the backend.
        const COMPILES_FUNCTION = 1 << 20;
        /// Can change the type of a column or an attribute, or what the name of a type means.
        const ALTERS_TYPE = 1 << 21;
        const LISTENS = 1 << 22;
        const HOLDS_CURSOR = 1 << 23;
        /// Can end what `HOLDS_STATE`, `PREPARES` or `USES_TEMP_SCHEMA` created.
        const RELEASES_STATE = 1 << 24;
        /// Calls `lastval` or `currval`.
        const READS_SEQUENCE = 1 << 25;
        /// Calls a `pg_` function, some of which have effects outside the transaction.
        const CALLS_SYSTEM_FUNCTION = 1 << 26;
        /// Runs a function that copies a column's type with `%type` when it is compiled.
        const COPIES_COLUMN_TYPE = 1 << 27;
        /// DDL that can give the name of such a column, or of its table, another meaning.
        const REDEFINES_COPIED_COLUMN = 1 << 28;
        /// Fires a trigger that can run at the end of the transaction.
        const DEFERS_TRIGGER = 1 << 29;

        const HOLDS_STATE = Self::HOLDS_LOCK.bits() | Self::LISTENS.bits() | Self::HOLDS_CURSOR.bits();

        const HIDES_SETTING = Self::HIDES_PARSE_SETTING.bits() | Self::HIDES_OTHER_SETTING.bits();
        const DDL = Self::CHANGES_RELATIONS.bits() | Self::CHANGES_CATALOG.bits() | Self::USES_TEMP_SCHEMA.bits();
        /// State that outlasts the transaction, and that another connection cannot reproduce.
        const SESSION_STATE = Self::HOLDS_STATE.bits() | Self::PREPARES.bits() | Self::USES_TEMP_SCHEMA.bits()
            | Self::HIDES_SETTING.bits() | Self::UNRESETTABLE.bits();
    }
}

impl Flags {
    /// For code that cannot be read.
    pub const WORST_CASE: Self = Self::all();
    /// A statement with no other flag only reads.
    pub const READ_ONLY: Self = Self::RUNS_PLANS
        .union(Self::FOLDS_STATE)
        .union(Self::READS_DATA)
        .union(Self::READS_SESSION)
        .union(Self::READS_ANY_CUSTOM_SETTING)
        .union(Self::UNCACHEABLE)
        .union(Self::READS_START_TIME)
        .union(Self::COMPILES_FUNCTION)
        .union(Self::COPIES_COLUMN_TYPE)
        .union(Self::DEFERS_TRIGGER);

    pub(super) fn without_those_disabled_for_test(self) -> Self {
        let switches = [
            ("unresettable", Self::UNRESETTABLE),
            ("sets_settings", Self::HIDES_SETTING),
            ("folds_state", Self::FOLDS_STATE),
            ("runs_plans", Self::RUNS_PLANS),
            ("reads_settings", Self::READS_ANY_CUSTOM_SETTING),
        ];
        let disabled = switches
            .iter()
            .filter(|(name, _)| is_disabled_for_test(name));
        disabled.fold(self, |flags, &(_, disabled)| flags - disabled)
    }
}

/// The lowercase name of a setting with a dot. It needs no escaping in a SQL string.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct CustomSetting(Arc<str>);

impl CustomSetting {
    /// Returns `None` for a name that rpool does not track, which callers treat as computed.
    pub fn new(name: &[u8]) -> Option<Self> {
        let is_plain = name
            .iter()
            .all(|byte| byte.is_ascii_alphanumeric() || b"_$.".contains(byte));
        (is_plain && name.len() <= MAX_SETTING_NAME_BYTES)
            .then(|| Self(String::from_utf8_lossy(&name.to_ascii_lowercase()).into()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Effects {
    pub flags: Flags,
    /// The custom settings that it can read, sorted.
    pub reads: Vec<CustomSetting>,
    /// The custom settings that it can set, sorted.
    pub sets: Vec<CustomSetting>,
}

impl Effects {
    pub fn add_read(&mut self, name: &CustomSetting) -> bool {
        insert_bounded(
            &mut self.reads,
            name,
            &mut self.flags,
            Flags::READS_ANY_CUSTOM_SETTING,
        )
    }

    pub fn add_set(&mut self, name: &CustomSetting) -> bool {
        insert_bounded(&mut self.sets, name, &mut self.flags, Flags::UNRESETTABLE)
    }

    /// Returns true if `self` changed.
    pub fn merge(&mut self, other: &Self) -> bool {
        let flags_before = self.flags;
        self.flags |= other.flags;
        let mut has_new_name = false;
        other
            .reads
            .iter()
            .for_each(|name| has_new_name |= self.add_read(name));
        other
            .sets
            .iter()
            .for_each(|name| has_new_name |= self.add_set(name));
        has_new_name || self.flags != flags_before
    }
}

fn insert_bounded(
    names: &mut Vec<CustomSetting>,
    name: &CustomSetting,
    flags: &mut Flags,
    overflow: Flags,
) -> bool {
    match names.binary_search(name) {
        Err(index) if names.len() < MAX_SETTING_NAMES => {
            names.insert(index, name.clone());
            return true;
        }
        Err(_) => *flags |= overflow,
        Ok(_) => {}
    }
    false
}
