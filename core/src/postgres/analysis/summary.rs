//! What a borrower's SQL text shows without the catalog.

use std::sync::atomic::AtomicU64;

use super::commands::{Command, StatementKind};
use super::effects::{Effects, Flags};
use super::names::{MAX_NAME_BYTES, Reference, Usage};
use super::relations::find_relations;
use super::scan::{Language, Scanner};
use super::tokens::{ScanOptions, Script, Tokens};
use crate::postgres::lexer::TokenKind;

/// A statement with more relations is not cached, as validating them would cost more than parsing.
const MAX_VALIDATED_RELATIONS: usize = 64;

/// A statement of a text that the logical session follows.
#[derive(Clone, Debug)]
pub struct IndexedCommand {
    /// The statement's position among those of its text.
    pub index: usize,
    pub command: Command,
    pub sql: Box<[u8]>,
}

/// A relation's name as the statement spells it. It contains no `'` and no backslash.
#[derive(Debug, PartialEq, Eq)]
pub struct RelationName {
    pub sql: Box<[u8]>,
    pub is_qualified: bool,
    /// False for a name in a `regclass` literal, whose columns the statement does not use.
    pub has_columns: bool,
}

#[derive(Debug, Default)]
pub struct Summary {
    /// That of the first statement.
    pub kind: StatementKind,
    pub statement_count: usize,
    pub has_parameters: bool,
    /// It is one statement with a RETURNING clause.
    pub has_returning: bool,
    /// False if it has only DDL, which names functions and tables without running their code.
    pub runs_functions: bool,
    pub has_commit: bool,
    /// A [`Command::Set`] of it is a SELECT.
    has_setting_query: bool,
    /// It may choose an isolation level above READ COMMITTED.
    pub raises_isolation: bool,
    /// Without the changes of [`Command::Set`], which are resolved with the parameters.
    pub effects: Effects,
    /// Sorted, without duplicates.
    pub references: Vec<Reference>,
    /// The functions and relations whose effects only the catalog shows, each as a `Usage::Call`.
    pub required_names: Vec<Reference>,
    pub commands: Vec<IndexedCommand>,
    /// Set for a single query or DML statement whose relations can all be validated.
    pub relations: Option<Vec<RelationName>>,
    /// The id of the last catalog that it was looked up in, and the result in the lowest bit.
    pub(super) catalog_lookup: AtomicU64,
}

impl Summary {
    /// `is_cache_candidate` is false for a text that is too long to be cached.
    pub fn new(text: &[u8], options: ScanOptions, is_cache_candidate: bool) -> Self {
        let (mut summary, mut scanner) = (Self::default(), Scanner::default());
        let (mut script, mut has_atomic_body) = (Script::new(text, options), false);
        let mut compacted_length = 0;
        while let Some(tokens) = script.next_statement() {
            let kind = StatementKind::of(tokens);
            let relations = if kind == StatementKind::Plain {
                find_relations(tokens)
            } else {
                Vec::new()
            };
            scanner
                .required_names
                .extend(relations.iter().map(|relation| {
                    tokens.to_reference(&relation.name(relation.len() - 1), Usage::Call)
                }));
            if summary.statement_count == 0 {
                summary.kind = kind;
                summary.relations = (is_cache_candidate && kind == StatementKind::Plain)
                    .then(|| name_relations(tokens, &relations))
                    .flatten();
            }
            summary.has_commit |= kind == StatementKind::Commit;
            summary.has_parameters |=
                (0..tokens.len()).any(|index| tokens.kind(index) == Some(TokenKind::Parameter));
            // The semicolons of these bodies do not end a statement, so later indexes would be wrong.
            has_atomic_body |= tokens.text(0) == b"create"
                && (tokens.contains(b"atomic") || tokens.contains(b"rule"));
            let command = Command::parse(tokens).filter(|_| !has_atomic_body);
            let name_count = scanner.required_names.len();
            if !matches!(command, Some(Command::Set(_))) {
                scanner.scan_statement(tokens, Language::Sql);
            }
            summary.runs_functions |= match tokens.text(0) {
                b"alter" | b"create" => {
                    let has_expression = scanner.required_names.len() > name_count
                        || (tokens.text(0) == b"create" && tokens.contains(b"as"));
                    has_expression
                        && !(tokens.contains(b"function") || tokens.contains(b"procedure"))
                }
                word => !matches!(
                    word,
                    b"drop" | b"comment" | b"grant" | b"revoke" | b"begin" | b"commit"
                ),
            };
            summary.has_returning = summary.statement_count == 0 && tokens.contains(b"returning");
            if matches!(
                tokens.text(0),
                b"unlisten" | b"close" | b"deallocate" | b"discard" | b"drop"
            ) {
                scanner.effects.flags |= Flags::RELEASES_STATE;
            }
            match (tokens.text(0), tokens.text(1)) {
                (b"discard", b"all") => scanner.effects.flags |= Flags::PREPARES,
                (b"show", _) => {}
                (b"commit" | b"rollback", b"prepared") | (b"prepare", b"transaction") => {
                    scanner.effects.flags |= Flags::WRITES
                }
                // A utility command writes unless it is known not to.
                _ if kind == StatementKind::Other && command.is_none() => {
                    scanner.effects.flags |= Flags::WRITES
                }
                _ => {}
            }
            if let Some(command) = command {
                summary.has_setting_query |=
                    matches!(command, Command::Set(_)) && kind == StatementKind::Plain;
                summary.raises_isolation |= matches!(command, Command::Begin | Command::Set(_))
                    && mentions_snapshot_isolation(tokens);
                summary.commands.push(IndexedCommand {
                    index: summary.statement_count,
                    command,
                    sql: tokens.source().into(),
                });
            }
            summary.statement_count += 1;
            if scanner.references.len() > 2 * compacted_length + 4096 {
                compacted_length = sort_and_deduplicate(&mut scanner.references);
                sort_and_deduplicate(&mut scanner.required_names);
            }
        }
        if has_atomic_body && summary.statement_count > 1 {
            scanner.effects.flags |= Flags::HIDES_PARSE_SETTING;
        }
        if scanner.has_relative_time || summary.statement_count != 1 {
            summary.relations = None;
        }
        scanner.references.push(Reference::IMPLICIT);
        sort_and_deduplicate(&mut scanner.references);
        sort_and_deduplicate(&mut scanner.required_names);
        summary.required_names = scanner.required_names;
        (summary.effects, summary.references) = (scanner.effects, scanner.references);
        summary
    }

    /// Each part counts as one statement, as the extended protocol refuses several.
    pub fn concatenate<'a>(parts: impl Iterator<Item = &'a Self>) -> Self {
        let (mut summary, mut previous) = (Self::default(), None);
        for (index, part) in parts.enumerate() {
            if index == 0 {
                summary.kind = part.kind;
            }
            summary.statement_count += 1;
            let command = part.commands.first().cloned();
            summary
                .commands
                .extend(command.map(|command| IndexedCommand { index, ..command }));
            if previous
                .replace(part)
                .is_some_and(|previous| std::ptr::eq(previous, part))
            {
                continue;
            }
            summary.has_commit |= part.has_commit;
            summary.runs_functions |= part.runs_functions;
            summary.has_setting_query |= part.has_setting_query;
            summary.raises_isolation |= part.raises_isolation;
            summary.effects.merge(&part.effects);
            summary.references.extend(&part.references);
            summary.required_names.extend(&part.required_names);
        }
        sort_and_deduplicate(&mut summary.references);
        summary
    }

    /// Whether it can fix the snapshot of a transaction above READ COMMITTED.
    pub fn takes_snapshot(&self) -> bool {
        self.has_setting_query || !self.is_replayable()
    }

    /// Whether every statement only changes settings or controls the transaction.
    pub fn is_replayable(&self) -> bool {
        let is_replayable = |command: &&IndexedCommand| {
            !matches!(command.command, Command::Define(_) | Command::Call(_))
        };
        self.commands.iter().filter(is_replayable).count() == self.statement_count
            || (self.statement_count == 1
                && matches!(self.kind, StatementKind::Commit | StatementKind::Rollback))
    }
}

fn sort_and_deduplicate(references: &mut Vec<Reference>) -> usize {
    references.sort_unstable();
    references.dedup();
    references.len()
}

fn mentions_snapshot_isolation(tokens: Tokens<'_>) -> bool {
    (0..tokens.len()).any(|index| {
        let content = tokens.decode(index).to_ascii_lowercase();
        content.starts_with(b"repeatable") || content.starts_with(b"serializable")
    })
}

fn name_relations(tokens: Tokens<'_>, relations: &[Tokens<'_>]) -> Option<Vec<RelationName>> {
    let mut names = Vec::new();
    for relation in relations {
        let parts: Vec<_> = (0..relation.len())
            .map(|index| relation.slice(index..index + 1).source())
            .collect();
        // `regclass` reads no Unicode escapes, and an over-long name causes a notice.
        let is_plain = |part: &&[u8]| {
            part.len() <= MAX_NAME_BYTES && !part.iter().any(|byte| b"'\\&".contains(byte))
        };
        if !parts.iter().all(is_plain) || names.len() == MAX_VALIDATED_RELATIONS {
            return None;
        }
        let name = RelationName {
            sql: parts.concat().into(),
            is_qualified: parts.len() > 1,
            has_columns: true,
        };
        if !names.contains(&name) {
            names.push(name);
        }
    }
    for index in (0..tokens.len()).filter(|&index| is_regclass_literal(tokens, index)) {
        let sql = tokens.decode(index);
        if sql.iter().any(|byte| b"'\\".contains(byte)) || names.len() == MAX_VALIDATED_RELATIONS {
            return None;
        }
        names.push(RelationName {
            is_qualified: sql.contains(&b'.'),
            sql: sql.into(),
            has_columns: false,
        });
    }
    Some(names)
}

fn is_regclass_literal(tokens: Tokens<'_>, index: usize) -> bool {
    let is_sequence_argument = tokens.previous(index) == b"("
        && matches!(
            tokens.text(index.wrapping_sub(2)),
            b"nextval" | b"currval" | b"setval"
        );
    tokens.kind(index) == Some(TokenKind::String)
        && match tokens.text(index + 1) {
            b"::" => tokens.text(tokens.find_name_end(index + 2)) == b"regclass",
            _ => is_sequence_argument,
        }
}
