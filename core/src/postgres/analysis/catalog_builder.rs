//! Building a [`Catalog`] from the rows of `catalog.sql`, by propagating effects to a fixpoint.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use foldhash::{HashMap, HashSet};

use super::builtins;
use super::catalog::Catalog;
use super::effects::{CustomSetting, Effects, Flags};
use super::names::{CopiedColumn, MAX_NAME_BYTES, Reference, Usage};
use super::scan::{self, Language, Scanner};
use super::tokens::ScanOptions;

/// SQL syntax such as IN, JOIN USING, ORDER BY and LIKE uses these operators without naming them.
const IMPLICIT_OPERATORS: [&[u8]; 12] = [
    b"=", b"<>", b"<", b">", b"<=", b">=", b"~", b"!~", b"~~", b"!~~", b"~~*", b"!~~*",
];

#[derive(Default)]
struct Node {
    effects: Effects,
    is_immutable: bool,
}

/// Rows are added one at a time, so that no function body is kept.
pub struct CatalogBuilder {
    options: ScanOptions,
    nodes: HashMap<Reference, Node>,
    /// The second name inherits the effects of the first.
    edges: Vec<(Reference, Reference)>,
    relations: Vec<(Reference, u32)>,
    /// The relations that functions name, or that triggers fire on.
    watched: HashSet<Reference>,
    known_names: Vec<Reference>,
    type_sources: Vec<(Reference, Reference)>,
    copied_columns: BTreeSet<CopiedColumn>,
    /// The number of row types, domains and enums with each name.
    type_counts: HashMap<Reference, u32>,
    /// The number of functions with each name, and what all of them set.
    functions: HashMap<Reference, (u32, Vec<CustomSetting>)>,
}

impl CatalogBuilder {
    pub fn get_query(server_version: u32) -> &'static str {
        fn build(function_body: &str) -> String {
            let words: Vec<_> = include_str!("catalog.sql").split_whitespace().collect();
            words.join(" ").replace("@FUNCTION_BODY@", function_body)
        }
        static WITH_SQL_BODIES: LazyLock<String> =
            LazyLock::new(|| build("pg_catalog.pg_get_function_sqlbody(p.oid)"));
        static WITHOUT_SQL_BODIES: LazyLock<String> = LazyLock::new(|| build("''"));
        if server_version >= 140_000 {
            &WITH_SQL_BODIES
        } else {
            &WITHOUT_SQL_BODIES
        }
    }

    /// `has_exact_names` is true if the server's encoding is UTF-8.
    pub fn new(has_exact_names: bool) -> Self {
        Self {
            options: ScanOptions {
                has_exact_names,
                ..ScanOptions::DEFAULT
            },
            nodes: HashMap::default(),
            edges: Vec::new(),
            relations: Vec::new(),
            watched: HashSet::default(),
            known_names: Vec::new(),
            type_sources: Vec::new(),
            copied_columns: BTreeSet::new(),
            type_counts: HashMap::default(),
            functions: HashMap::default(),
        }
    }

    /// NULL fields are empty.
    pub fn add_row(&mut self, [kind, name, text, details @ ..]: [&[u8]; 7]) {
        let [read, write, call] =
            [Usage::Read, Usage::Write, Usage::Call].map(|usage| self.to_reference(name, usage));
        if matches!(kind, b"f" | b"n") {
            self.known_names.push(call);
        }
        match kind {
            b"k" => self.known_names.extend(
                text.split(|&byte| byte == b',')
                    .map(|name| Reference::new(name, Usage::Call, self.options.has_exact_names)),
            ),
            b"f" => self.add_function(name, text, details),
            b"n" => self.add_relation(name, text, details[0]),
            b"y" => *self.type_counts.entry(read).or_default() += 1,
            // A trigger, and a deferrable one.
            b"t" | b"T" => {
                if kind == b"T" {
                    self.nodes.entry(write).or_default().effects.flags |= Flags::DEFERS_TRIGGER;
                }
                self.watched.insert(read);
                self.add_code(write, text);
            }
            // A view or an inheritance parent passes writes on to what it reads.
            b"v" => {
                self.add_code(read, text);
                self.add_code(write, &[b"delete ", text].concat());
            }
            b"r" => self.add_code(read, text),
            b"w" => self.add_code(write, text),
            b"o" if !IMPLICIT_OPERATORS.contains(&name) => self.add_code(call, text),
            b"c" => self.add_code(call, text),
            b"l" => self.add_code(Reference::LOGIN_TRIGGERS, text),
            b"e" => self.add_code(Reference::DDL_TRIGGERS, text),
            _ => self.add_code(Reference::IMPLICIT, text),
        }
    }

    fn to_reference(&self, name: &[u8], usage: Usage) -> Reference {
        Reference::new(name, usage, self.options.has_exact_names)
    }

    /// Lets a statement in another encoding reach `name`, which truncation may have made ASCII.
    fn add_encoding_alias(&mut self, name: &[u8], usage: Usage) {
        if !name.is_ascii() || name.len() + 3 >= MAX_NAME_BYTES {
            self.edges.push((
                self.to_reference(name, usage),
                self.to_reference(Reference::NON_ASCII_NAME, usage),
            ));
        }
    }

    fn add_relation(&mut self, name: &[u8], oid: &[u8], relkind: &[u8]) {
        let read = self.to_reference(name, Usage::Read);
        self.relations.extend(
            str::from_utf8(oid)
                .ok()
                .and_then(|oid| oid.parse().ok())
                .map(|oid| (read, oid)),
        );
        *self.type_counts.entry(read).or_default() += 1;
        if relkind == b"c" {
            self.watched.insert(read);
        }
        // A plan that casts to a row type is not invalidated when its columns change.
        self.nodes
            .entry(self.to_reference(name, Usage::Cast))
            .or_default()
            .effects
            .flags |= Flags::UNCACHEABLE;
        for usage in [Usage::Read, Usage::Write] {
            self.edges.push((
                self.to_reference(name, usage),
                self.to_reference(Reference::COMPUTED_NAME, usage),
            ));
        }
        for usage in [Usage::Read, Usage::Write, Usage::Cast] {
            self.add_encoding_alias(name, usage);
        }
    }

    fn add_code(&mut self, owner: Reference, text: &[u8]) {
        let mut scanner = Scanner::default();
        scanner.scan_code(text, Language::Sql, self.options);
        // Definitions of triggers and rules start with CREATE, and literals in them are already parsed.
        scanner.effects.flags -= Flags::CHANGES_RELATIONS;
        scanner
            .references
            .retain(|&reference| reference != Reference::DDL_TRIGGERS);
        self.add_scanned(owner, scanner);
    }

    fn add_scanned(&mut self, owner: Reference, mut scanner: Scanner) {
        scanner.references.sort_unstable();
        scanner.references.dedup();
        self.edges.extend(
            scanner
                .references
                .iter()
                .map(|&reference| (reference, owner)),
        );
        self.nodes
            .entry(owner)
            .or_default()
            .effects
            .merge(&scanner.effects);
    }

    fn add_function(
        &mut self,
        name: &[u8],
        body: &[u8],
        [language, attributes, defaults, setting_names]: [&[u8]; 4],
    ) {
        let (call, volatility) = (
            self.to_reference(name, Usage::Call),
            attributes.first().copied().unwrap_or(b'v'),
        );
        let (mut scanner, mut unconditional_sets) = (Scanner::default(), Vec::new());
        match language {
            b"sql" | b"plpgsql" => {
                let is_plpgsql = language == b"plpgsql";
                scanner.scan_code(
                    body,
                    if is_plpgsql {
                        Language::Plpgsql
                    } else {
                        Language::Sql
                    },
                    self.options,
                );
                if scanner.depends_on_settings {
                    scanner.effects.flags |= Flags::RUNS_PLANS;
                }
                if scanner.has_relative_time {
                    scanner.effects.flags |= Flags::FOLDS_STATE;
                }
                if is_plpgsql {
                    scanner.effects.flags |= Flags::COMPILES_FUNCTION;
                    self.type_sources
                        .extend(scanner.type_sources.iter().map(|&source| (source, call)));
                    for (column, names) in scanner.copied_columns.drain(..) {
                        self.copied_columns.insert(column);
                        scanner.effects.flags |= Flags::COPIES_COLUMN_TYPE;
                        for name in names {
                            self.nodes.entry(name).or_default().effects.flags |=
                                Flags::REDEFINES_COPIED_COLUMN;
                        }
                    }
                }
                // A strict function does not run for a NULL argument.
                if !scanner.effects.sets.is_empty() && !attributes.contains(&b'S') {
                    unconditional_sets = scan::find_unconditional_sets(body, self.options);
                }
            }
            b"internal" => scanner.scan_code(&[body, b"()"].concat(), Language::Sql, self.options),
            b"c" => scanner.effects.flags = builtins::get_c_function_flags(name, volatility),
            // An interpreter's global variables survive every reset.
            _ => scanner.effects.flags = Flags::WORST_CASE,
        }
        // This text also names the row types of the parameters and the result.
        scanner.scan_code(defaults, Language::Sql, self.options);
        self.watched.extend(&scanner.references);
        // A SET clause is undone on return, but leaves its custom setting defined.
        for name in setting_names
            .split(|&byte| byte == b',')
            .filter(|name| name.contains(&b'.'))
        {
            scanner.add_hidden_setting(Some(name));
            if !attributes.contains(&b'S') {
                unconditional_sets.extend(CustomSetting::new(name));
            }
        }
        if attributes.contains(&b'R') && language != b"c" {
            // `row.name` calls it, and a cached statement would not notice a change to the row type.
            self.edges
                .push((call, self.to_reference(name, Usage::Read)));
            scanner.effects.flags |= Flags::UNCACHEABLE;
        }
        self.add_encoding_alias(name, Usage::Call);
        self.add_scanned(call, scanner);
        self.nodes.entry(call).or_default().is_immutable |= volatility == b'i';
        let (count, common_sets) = self
            .functions
            .entry(call)
            .or_insert_with(|| (0, unconditional_sets.clone()));
        *count += 1;
        common_sets.retain(|name| unconditional_sets.contains(name));
    }

    /// A function is compiled once for each backend, with the types that the search path then finds.
    fn mark_ambiguous_type_sources(&mut self) {
        for (source, function) in &self.type_sources {
            if self.functions[function].0 == 1
                && self.type_counts.get(source).is_some_and(|&count| count > 1)
            {
                self.nodes.entry(*function).or_default().effects.flags |= Flags::UNRESETTABLE;
            }
        }
    }

    /// Each node changes a bounded number of times, so this is linear in the number of edges.
    fn propagate(&mut self) {
        self.edges.sort_unstable();
        self.edges.dedup();
        let mut pending: Vec<_> = self.nodes.keys().copied().collect();
        while let Some(source) = pending.pop() {
            let node = self.nodes.entry(source).or_default();
            if node.is_immutable
                && node
                    .effects
                    .flags
                    .intersects(Flags::READS_DATA | Flags::READS_SESSION)
            {
                node.effects.flags |= Flags::FOLDS_STATE;
            }
            let effects = node.effects.clone();
            let first = self.edges.partition_point(|&(from, _)| from < source);
            for &(_, target) in self.edges[first..]
                .iter()
                .take_while(|&&(from, _)| from == source)
            {
                if self
                    .nodes
                    .entry(target)
                    .or_default()
                    .effects
                    .merge(&effects)
                {
                    pending.push(target);
                }
            }
        }
    }

    pub fn build(mut self) -> Catalog {
        self.mark_ambiguous_type_sources();
        self.propagate();
        self.known_names.sort_unstable();
        self.known_names.dedup();
        let mut catalog = Catalog {
            known_names: self.known_names,
            copied_columns: self.copied_columns.into_iter().collect(),
            ..Catalog::default()
        };
        let mut indexes = HashMap::<Effects, u32>::default();
        for (reference, Node { mut effects, .. }) in self.nodes {
            // These matter only inside the fixpoint, or for a login trigger.
            if reference != Reference::LOGIN_TRIGGERS {
                effects.flags -=
                    Flags::READS_DATA | Flags::READS_SESSION | Flags::CALLS_UNKNOWN_FUNCTION;
            }
            if effects != Effects::default() {
                let index = indexes.entry(effects).or_insert_with_key(|effects| {
                    catalog.distinct_effects.push(effects.clone());
                    catalog.distinct_effects.len() as u32 - 1
                });
                catalog.effect_indexes.insert(reference, *index);
            }
        }
        let setters = self
            .functions
            .into_iter()
            .filter(|(_, (_, sets))| !sets.is_empty());
        catalog.unconditional_sets = setters
            .map(|(function, (_, sets))| (function, sets))
            .collect();
        let watched = self
            .relations
            .iter()
            .filter(|(name, _)| self.watched.contains(name));
        catalog.watched_relations = watched.map(|&(_, oid)| oid).collect();
        catalog.watched_relations.sort_unstable();
        catalog
    }
}
