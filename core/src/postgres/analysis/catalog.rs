//! The effects of every user-defined name in a database.

use std::sync::atomic::{AtomicU64, Ordering};

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::effects::{CustomSetting, Effects, Flags};
use super::names::{CopiedColumn, Reference};
use super::summary::Summary;
use super::test_switch::is_disabled_for_test;

/// Unique in this process, and never 0.
#[derive(Debug)]
pub(super) struct CatalogId(u64);

impl Default for CatalogId {
    fn default() -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        Self(NEXT_ID.fetch_add(1, Ordering::Relaxed))
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Catalog {
    #[serde(skip)]
    pub(super) id: CatalogId,
    /// Indexes into `distinct_effects`. A name without effects has no entry.
    pub(super) effect_indexes: HashMap<Reference, u32>,
    pub(super) distinct_effects: Vec<Effects>,
    pub(super) unconditional_sets: HashMap<Reference, Vec<CustomSetting>>,
    /// Every function, relation and keyword, as a `Usage::Call`. Sorted.
    pub(super) known_names: Vec<Reference>,
    /// The sorted OIDs of the relations whose column types a backend can compile into a function.
    pub watched_relations: Vec<u32>,
    pub copied_columns: Vec<CopiedColumn>,
}

impl Catalog {
    /// The union of `direct` and the effects of `references`. Without a catalog, only `direct`.
    pub fn resolve(catalog: Option<&Self>, direct: &Effects, references: &[Reference]) -> Effects {
        let mut effects = direct.clone();
        if let Some(catalog) = catalog.filter(|catalog| !catalog.effect_indexes.is_empty()) {
            let indexes = references
                .iter()
                .filter_map(|reference| catalog.effect_indexes.get(reference));
            for named in indexes.filter_map(|&index| catalog.distinct_effects.get(index as usize)) {
                effects.merge(named);
            }
        }
        effects.flags = effects.flags.without_those_disabled_for_test();
        if is_disabled_for_test("reads_settings") {
            effects.reads.clear();
        }
        effects
    }

    /// [`Self::resolve`] for a statement.
    pub fn resolve_statement(catalog: Option<&Self>, summary: &Summary) -> Effects {
        let catalog = catalog.filter(|catalog| !catalog.adds_nothing_to(summary));
        Self::resolve(catalog, &summary.effects, &summary.references)
    }

    /// False if a name in the statement may belong to an object that is newer than this catalog.
    pub fn knows_all_names(&self, summary: &Summary) -> bool {
        self.adds_nothing_to(summary) || self.has_names(&summary.required_names)
    }

    fn has_names(&self, names: &[Reference]) -> bool {
        names
            .iter()
            .all(|name| self.known_names.binary_search(name).is_ok())
    }

    /// Whether every name is known and has no effects. The summary caches the answer, as the
    /// lookups miss the CPU's cache when many workers take turns.
    fn adds_nothing_to(&self, summary: &Summary) -> bool {
        let cached = summary.catalog_lookup.load(Ordering::Relaxed);
        if cached >> 1 == self.id.0 {
            return cached & 1 == 1;
        }
        let has_effects = |reference| self.effect_indexes.contains_key(reference);
        let adds_nothing =
            !summary.references.iter().any(has_effects) && self.has_names(&summary.required_names);
        summary
            .catalog_lookup
            .store(self.id.0 << 1 | u64::from(adds_nothing), Ordering::Relaxed);
        adds_nothing
    }

    /// Whether stored code calls `lastval` or `currval`, and could hide their error.
    pub fn reads_sequences(&self) -> bool {
        let mask = Flags::READS_SEQUENCE | Flags::UNRESETTABLE;
        self.distinct_effects
            .iter()
            .any(|effects| effects.flags & mask == Flags::READS_SEQUENCE)
    }

    /// The custom settings that a successful call of `function` has certainly set.
    pub fn get_unconditional_sets(&self, function: Reference) -> &[CustomSetting] {
        self.unconditional_sets
            .get(&function)
            .map_or(&[], Vec::as_slice)
    }
}
