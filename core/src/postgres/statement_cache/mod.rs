//! The statements that are prepared on one connection, and when to use them.
//!
//! The cache holds hashes in flat arrays and no SQL, so that exporting it is a few memory copies.

mod plan_monitor;
pub(crate) mod sentinel;
mod validation;

use std::hash::{Hash, Hasher};
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};
use siphasher::sip128::{Hasher128, SipHasher13};

use self::plan_monitor::PlanMonitor;
pub(crate) use self::plan_monitor::SLOW_THRESHOLD;
use self::sentinel::Sentinel;
pub(crate) use self::validation::build_validator;
use super::protocol::{Columns, Params, ResultFormats, WriteBuffer};
use super::request::Query;

const SQL_BYTES_PER_ENTRY: usize = 4096;
/// Lower ids belong to rpool's own statements. A statement has an even id, and its validator the next.
const FIRST_ID: u32 = 16;

pub(crate) type Key = [u64; 2];
/// A statement's id, and whether all columns are binary.
pub(crate) type DescriptionKey = (u32, bool);
pub(crate) type Name = [u8; 22];

// The bits of `Entry::flags`.
const HAS_VALIDATOR: u16 = 1;
/// Its validator cannot be prepared, so it is not prepared either.
const IS_EXCLUDED: u16 = 2;
/// An execution seemed slow, so later ones measure the server's share of the time.
const IS_TIMED: u16 = 4;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Entry {
    key: Key,
    binary_columns: u64,
    /// The cache's `lock_epoch` when it was last validated.
    validated_epoch: u64,
    id: u32,
    column_count: u16,
    sql_length: u16,
    flags: u16,
    plan_monitor: PlanMonitor,
}

/// What can show that a cached statement is stale.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Validation {
    /// Nothing: it was validated in this transaction, which still holds its locks.
    Done,
    Bind,
    /// Bind, and then its validator.
    Validator,
}

/// How a query is executed.
#[derive(Clone, Copy)]
pub(crate) enum ExecMode {
    Unnamed,
    /// It was seen before, so it is prepared under a new name.
    Prepare {
        key: Key,
        id: u32,
    },
    Cached {
        key: Key,
        id: u32,
        formats: ResultFormats,
        validation: Validation,
        is_timed: bool,
    },
}

#[derive(Serialize, Deserialize)]
pub(crate) struct StatementCache {
    capacity: usize,
    /// Keys the hashes, so that no SQL or setting can be chosen to collide.
    pub secret: [u64; 2],
    name_base: u64,
    next_id: u32,
    /// Changes whenever the session may have released locks, or changed what a name resolves to.
    lock_epoch: u64,
    /// Sorted by key.
    #[serde(with = "flat")]
    entries: Vec<Entry>,
    /// A ring buffer of the statements that recently ran once.
    #[serde(with = "flat")]
    seen: Vec<u32>,
    seen_next: usize,
    /// The ids whose Close message has not been sent.
    pending_closes: Vec<u32>,
    pub sentinel: Sentinel,
    pub has_write_check: bool,
    /// These spare the server a Describe. It refuses to run a statement whose result columns have
    /// changed, except in their tables.
    #[serde(skip)]
    pub descriptions: foldhash::HashMap<DescriptionKey, Columns>,
}

impl StatementCache {
    pub fn new(capacity: usize, [first, second, name_base]: [u64; 3]) -> Self {
        Self {
            capacity,
            secret: [first, second],
            name_base,
            next_id: FIRST_ID,
            lock_epoch: 0,
            entries: Vec::new(),
            seen: Vec::new(),
            seen_next: 0,
            pending_closes: Vec::new(),
            sentinel: Sentinel::default(),
            has_write_check: false,
            descriptions: Default::default(),
        }
    }

    pub fn disable(&mut self) {
        self.capacity = 0;
    }

    /// A name that no other connection uses, so that a proxy cannot confuse two statements.
    pub fn name(&self, id: u32) -> Name {
        let mut name = *b"rpool_0000000000000000";
        let number = self.name_base.wrapping_add(id.into());
        hex::encode_to_slice(number.to_be_bytes(), &mut name[6..]).expect("eight bytes fit");
        name
    }

    /// Returns `None` if `query` cannot be cached.
    pub fn compute_key(&self, query: &Query, settings: [u64; 2]) -> Option<Key> {
        if self.capacity == 0 || !query.sql.is_cacheable() || !query.more_params.is_empty() {
            return None;
        }
        let mut hasher = SipHasher13::new_with_keys(self.secret[0], self.secret[1]);
        (settings, query.sql.as_bytes(), query.binary_types).hash(&mut hasher);
        hasher.write_u8(query.untyped_as_text.into());
        query
            .params
            .declared
            .iter()
            .for_each(|declared| hasher.write_u32(declared.oid));
        Some(hasher.finish128().as_u64().into())
    }

    pub fn was_seen(&self, key: Key) -> bool {
        self.find(key).is_ok() || self.seen.contains(&(key[0] as u32))
    }

    pub fn choose_mode(&mut self, key: Key) -> ExecMode {
        if let Ok(index) = self.find(key) {
            return self.reuse(index);
        }
        if self.mark_seen(key) {
            return ExecMode::Unnamed;
        }
        ExecMode::Prepare {
            key,
            id: self.allocate_id(),
        }
    }

    pub fn allocate_id(&mut self) -> u32 {
        self.next_id = self.next_id.checked_add(2).unwrap_or(FIRST_ID);
        self.next_id
    }

    fn find(&self, key: Key) -> Result<usize, usize> {
        self.entries.binary_search_by_key(&key, |entry| entry.key)
    }

    /// Returns true if `key` was not seen recently.
    pub fn mark_seen(&mut self, key: Key) -> bool {
        let mark = key[0] as u32;
        if self.seen.contains(&mark) {
            return false;
        }
        match self.seen.get_mut(self.seen_next) {
            Some(oldest) => *oldest = mark,
            None => self.seen.push(mark),
        }
        self.seen_next = (self.seen_next + 1) % self.capacity.max(1);
        true
    }

    fn reuse(&mut self, index: usize) -> ExecMode {
        let entry = &mut self.entries[index];
        if entry.flags & IS_EXCLUDED != 0 || entry.plan_monitor.skips_execution() {
            return ExecMode::Unnamed;
        }
        // A validation that fails also ends the epoch.
        let is_validated =
            std::mem::replace(&mut entry.validated_epoch, self.lock_epoch) == self.lock_epoch;
        ExecMode::Cached {
            key: entry.key,
            id: entry.id,
            formats: ResultFormats {
                binary: entry.binary_columns,
                columns: entry.column_count,
            },
            validation: match (is_validated, entry.flags & HAS_VALIDATOR != 0) {
                (true, _) => Validation::Done,
                (false, false) => Validation::Bind,
                (false, true) => Validation::Validator,
            },
            is_timed: entry.flags & IS_TIMED != 0,
        }
    }

    /// Makes every statement validate its relations again.
    pub fn end_lock_epoch(&mut self) {
        self.lock_epoch += 1;
    }

    /// Keeps a statement that was prepared and succeeded.
    pub fn insert_statement(
        &mut self,
        key: Key,
        id: u32,
        sql_length: usize,
        formats: ResultFormats,
        has_validator: bool,
    ) {
        self.insert(Entry {
            key,
            id,
            validated_epoch: self.lock_epoch,
            binary_columns: formats.binary,
            column_count: formats.columns,
            sql_length: sql_length as u16,
            flags: if has_validator { HAS_VALIDATOR } else { 0 },
            ..Entry::zeroed()
        });
    }

    pub fn exclude_statement(&mut self, key: Key, id: u32) {
        self.insert(Entry {
            key,
            id,
            flags: IS_EXCLUDED,
            ..Entry::zeroed()
        });
    }

    /// Evicts the oldest entries until `entry` fits.
    fn insert(&mut self, entry: Entry) {
        let budget = self.capacity.saturating_mul(SQL_BYTES_PER_ENTRY);
        while self.entries.len() >= self.capacity
            || self.count_sql_bytes() + usize::from(entry.sql_length) > budget
        {
            let Some(oldest) = self.entries.iter().min_by_key(|entry| entry.id) else {
                break;
            };
            self.evict(oldest.key);
        }
        let (Ok(index) | Err(index)) = self.find(entry.key);
        self.entries.insert(index, entry);
    }

    fn count_sql_bytes(&self) -> usize {
        self.entries
            .iter()
            .map(|entry| usize::from(entry.sql_length))
            .sum()
    }

    /// `excess` is the time of a cached execution beyond a round trip. `is_server_time` says that
    /// the server was seen to be still working after [`SLOW_THRESHOLD`].
    pub fn record_duration(
        &mut self,
        key: Key,
        params: &Params,
        excess: Duration,
        is_server_time: bool,
    ) {
        let Ok(index) = self.find(key) else { return };
        let entry = &mut self.entries[index];
        if is_server_time || excess < SLOW_THRESHOLD {
            entry.plan_monitor.record(params, excess);
        } else {
            entry.flags |= IS_TIMED;
        }
    }

    pub fn evict(&mut self, key: Key) {
        if let Ok(index) = self.find(key) {
            let entry = self.entries.remove(index);
            self.queue_close(entry.id);
        }
    }

    pub fn clear(&mut self) {
        self.sentinel.invalidate();
        self.has_write_check = false;
        self.pending_closes
            .extend(self.entries.drain(..).map(|entry| entry.id));
    }

    /// Closes the statement and its validator with the next extended-protocol request.
    pub fn queue_close(&mut self, id: u32) {
        self.pending_closes.push(id);
    }

    pub fn write_closes(&mut self, write_buffer: &mut WriteBuffer) {
        while let Some(id) = self.pending_closes.pop() {
            self.descriptions.retain(|&(other, _), _| other != id);
            write_buffer.close_statement(&self.name(id));
            write_buffer.close_statement(&self.name(id | 1));
        }
    }
}

/// Serializes an array of plain data as its bytes.
mod flat {
    use bytemuck::Pod;
    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<T: Pod, S: Serializer>(items: &[T], serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(bytemuck::cast_slice(items))
    }

    pub fn deserialize<'de, T: Pod, D: Deserializer<'de>>(
        deserializer: D,
    ) -> Result<Vec<T>, D::Error> {
        <&[u8]>::deserialize(deserializer).map(bytemuck::pod_collect_to_vec)
    }
}
