//! Collecting the effects and the references of SQL and PL/pgSQL code.

use memchr::memmem;

use super::builtins;
use super::commands::{self, SettingKind};
use super::dynamic_sql;
use super::effects::{CustomSetting, Effects, Flags};
use super::names::{CopiedColumn, Reference, Usage};
use super::relations::find_relations;
use super::tokens::{ScanOptions, Script, Tokens};
use crate::postgres::lexer::{self, Dialect, TokenKind};

/// Code inside a string inside a string. Deeper code counts as unreadable.
const MAX_NESTING: usize = 4;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Language {
    Sql,
    Plpgsql,
}

#[derive(Debug, Default)]
pub(super) struct Scanner {
    pub effects: Effects,
    pub references: Vec<Reference>,
    /// See [`super::Summary::required_names`].
    pub required_names: Vec<Reference>,
    /// It has a literal such as `'now'`, which is evaluated when it is parsed.
    pub has_relative_time: bool,
    /// Its plans can depend on the role or on settings.
    pub depends_on_settings: bool,
    /// Names that a PL/pgSQL declaration takes a type from.
    pub type_sources: Vec<Reference>,
    /// Each with its two names, as `Usage::Redefine`.
    pub copied_columns: Vec<(CopiedColumn, [Reference; 2])>,
    /// Inside a PL/pgSQL declaration section.
    is_declaring: bool,
    nesting: usize,
}

impl Scanner {
    /// Scans a function body or other stored code, whose settings changes are all hidden.
    pub fn scan_code(&mut self, text: &[u8], language: Language, options: ScanOptions) {
        if self.nesting == MAX_NESTING {
            return self.effects.flags |= Flags::WORST_CASE;
        }
        self.nesting += 1;
        // The body is lexed when it runs, under either value of `standard_conforming_strings`.
        let variants: &[bool] = if lexer::depends_on_dialect(text) {
            &[true, false]
        } else {
            &[true]
        };
        for &standard_strings in variants {
            let dialect = Dialect {
                standard_strings,
                ..options.dialect
            };
            let mut script = Script::new(text, ScanOptions { dialect, ..options });
            while let Some(tokens) = script.next_statement() {
                self.scan_statement(tokens, language);
                if !find_relations(tokens).is_empty() {
                    self.effects.flags |= Flags::READS_DATA;
                    self.depends_on_settings = true;
                }
            }
        }
        self.nesting -= 1;
    }

    pub fn scan_statement(&mut self, tokens: Tokens<'_>, language: Language) {
        if language == Language::Plpgsql {
            self.scan_declaration(tokens);
        }
        let mut flags = Flags::empty();
        for index in 0..tokens.len() {
            if is_command_start(tokens, index, language) {
                flags |= self.scan_command(tokens.skip(index), language);
            }
            if tokens.kind(index) == Some(TokenKind::Word) && tokens.previous(index) != b"." {
                flags |= self.scan_keyword(tokens, index, language);
            }
        }
        if flags.intersects(Flags::DDL) {
            flags |= Flags::WRITES;
            self.references.push(Reference::DDL_TRIGGERS);
            let names = (0..tokens.len()).filter(|&index| is_redefined_name(tokens, index));
            self.references.extend(
                names.map(|index| tokens.to_reference(&tokens.name(index), Usage::Redefine)),
            );
        }
        self.effects.flags |= flags;
        for index in 0..tokens.len() {
            match tokens.kind(index) {
                Some(TokenKind::Word | TokenKind::QuotedName) => {
                    self.scan_name(tokens, index, flags)
                }
                Some(TokenKind::String) => self.scan_string(&tokens.decode(index)),
                Some(TokenKind::Operator) => self
                    .references
                    .push(tokens.to_reference(tokens.text(index), Usage::Call)),
                _ => {}
            }
        }
    }

    /// Collects the unqualified type names of the variables that a statement declares.
    fn scan_declaration(&mut self, tokens: Tokens<'_>) {
        let (mut variable_index, mut is_in_type) = (0, true);
        for index in 0..tokens.len() {
            match tokens.text(index) {
                b"declare" => {
                    (self.is_declaring, variable_index, is_in_type) = (true, index + 1, true)
                }
                b"begin" => self.is_declaring = false,
                b":" | b":=" | b"=" | b"default" | b"for" | b"is" => is_in_type = false,
                _ if self.is_declaring
                    && is_in_type
                    && index > variable_index
                    && tokens.is_name(index)
                    && tokens.previous(index) != b"."
                    && tokens.text(index + 1) != b"." =>
                {
                    self.type_sources
                        .push(tokens.to_reference(&tokens.name(index), Usage::Read));
                }
                _ => {}
            }
        }
    }

    /// `tokens` start at a command's first word.
    fn scan_command(&mut self, tokens: Tokens<'_>, language: Language) -> Flags {
        // In PL/pgSQL these words can also be variables, or follow THEN in a CASE expression.
        let has_operand = tokens.is_name(1)
            && !matches!(
                tokens.text(1),
                b"end" | b"else" | b"when" | b"is" | b"and" | b"or"
            );
        match (tokens.text(0), tokens.text(1)) {
            (b"load", _) if tokens.kind(1) == Some(TokenKind::String) => Flags::UNRESETTABLE,
            (b"do", _) => self.scan_routine_body(tokens, Language::Plpgsql),
            (b"analyze" | b"analyse" | b"vacuum" | b"cluster" | b"reindex", _) => {
                Flags::CHANGES_RELATIONS
            }
            (b"declare", _) if language == Language::Sql && tokens.contains(b"hold") => {
                Flags::HOLDS_CURSOR
            }
            (b"declare", _) if language == Language::Sql => Flags::WRITES,
            (b"copy", _) if tokens.contains(b"from") => Flags::WRITES | Flags::ADVANCES_SEQUENCE,
            _ if !has_operand => Flags::empty(),
            (b"discard", b"all") => Flags::PREPARES | Flags::HIDES_PARSE_SETTING,
            (b"set" | b"reset", _) => {
                self.add_hidden_setting(
                    commands::parse_set_target(tokens)
                        .map(|(name, _)| name)
                        .as_deref(),
                );
                Flags::empty()
            }
            (b"show", _) => {
                self.add_setting_read(
                    commands::parse_set_target(tokens)
                        .map(|(name, _)| name)
                        .as_deref(),
                );
                Flags::empty()
            }
            (b"prepare", b"transaction") => Flags::empty(),
            (b"prepare" | b"deallocate", _) => Flags::PREPARES,
            (b"listen", _) => Flags::LISTENS,
            (b"lock" | b"notify" | b"open" | b"comment", _) => Flags::WRITES,
            (b"truncate" | b"refresh", _)
            | (b"drop", b"table" | b"index")
            | (b"create", b"index" | b"unique") => Flags::CHANGES_RELATIONS,
            (
                b"create" | b"alter" | b"drop" | b"grant" | b"revoke" | b"reassign" | b"import"
                | b"security",
                _,
            ) => self.scan_ddl(tokens),
            _ => Flags::empty(),
        }
    }

    fn scan_ddl(&mut self, tokens: Tokens<'_>) -> Flags {
        let object = tokens.skip(if tokens.text(1) == b"or" { 3 } else { 1 });
        match (tokens.text(0), object.text(0)) {
            (b"create", b"temp" | b"temporary" | b"local" | b"global") => Flags::USES_TEMP_SCHEMA,
            // The catalog does not know the new function, which this borrower may call.
            (b"create" | b"alter", b"function" | b"procedure" | b"routine") => {
                let body_flags = if tokens.contains(b"language") {
                    self.scan_routine_body(tokens, Language::Plpgsql)
                } else {
                    Flags::empty()
                };
                body_flags | Flags::CHANGES_CATALOG | Flags::RUNS_PLANS | Flags::FOLDS_STATE
            }
            (b"create" | b"drop", b"type" | b"domain") => {
                Flags::CHANGES_CATALOG | Flags::ALTERS_TYPE
            }
            (b"alter", _) if object.skip(1).contains(b"type") || tokens.contains(b"rename") => {
                Flags::CHANGES_CATALOG | Flags::ALTERS_TYPE
            }
            _ => Flags::CHANGES_CATALOG,
        }
    }

    /// For DO and CREATE FUNCTION. `language` is how a body in SQL or PL/pgSQL is scanned.
    fn scan_routine_body(&mut self, tokens: Tokens<'_>, language: Language) -> Flags {
        let mut flags = Flags::empty();
        for index in 1..tokens.len() {
            if tokens.previous(index) == b"language"
                && tokens.text(index + 1) != b","
                && tokens.text(index + 1) != b")"
            {
                if !matches!(
                    &*tokens.decode(index).to_ascii_lowercase(),
                    b"sql" | b"plpgsql"
                ) {
                    flags |= Flags::WORST_CASE;
                }
            } else if tokens.kind(index) == Some(TokenKind::String)
                && (tokens.text(0) == b"do" || tokens.previous(index) == b"as")
            {
                self.scan_code(&tokens.decode(index), language, tokens.options);
            }
        }
        flags
    }

    fn scan_keyword(&mut self, tokens: Tokens<'_>, index: usize, language: Language) -> Flags {
        let (previous, next) = (tokens.previous(index), tokens.text(index + 1));
        match tokens.text(index) {
            b"insert" | b"merge" if next == b"into" => Flags::WRITES | Flags::ADVANCES_SEQUENCE,
            b"update" | b"delete" => Flags::WRITES,
            // An identity column has no default expression in the catalog.
            b"default" if previous == b"=" => Flags::ADVANCES_SEQUENCE,
            // The next transaction inherits characteristics that the settings log drops.
            b"chain" if previous == b"and" => Flags::WRITES,
            b"regclass" | b"nextval" | b"currval" | b"setval" => {
                // Parsing resolves a name in a literal through the search path.
                self.depends_on_settings = true;
                Flags::empty()
            }
            b"share" if matches!(previous, b"for" | b"key") => Flags::WRITES,
            b"temp" | b"temporary"
                if matches!(previous, b"into" | b"create" | b"local" | b"global") =>
            {
                Flags::USES_TEMP_SCHEMA
            }
            // SELECT … INTO creates a table, as does EXPLAIN ANALYZE CREATE TABLE.
            b"into"
                if language == Language::Sql
                    && !matches!(previous, b"insert" | b"merge" | b"as") =>
            {
                Flags::CHANGES_RELATIONS
            }
            b"create" if index > 0 && language == Language::Sql && previous != b"as" => {
                Flags::CHANGES_RELATIONS
            }
            b"null" => {
                // `transform_null_equals`
                self.depends_on_settings |= previous == b"=" || next == b"=";
                Flags::empty()
            }
            b"type" | b"rowtype" if previous == b"%" => {
                let names = [2, 4].map(|distance| tokens.name(index.wrapping_sub(distance)));
                self.type_sources.extend(
                    names
                        .iter()
                        .map(|name| tokens.to_reference(name, Usage::Read)),
                );
                if tokens.text(index) == b"type" && tokens.text(index.wrapping_sub(3)) == b"." {
                    let [column, table] = &names;
                    let references =
                        [table, column].map(|name| tokens.to_reference(name, Usage::Redefine));
                    self.copied_columns
                        .push((CopiedColumn::new(table, column), references));
                }
                Flags::empty()
            }
            b"execute"
                if language == Language::Plpgsql
                    && !matches!(next, b"function" | b"procedure" | b"on" | b",") =>
            {
                self.scan_dynamic_sql(find_execute_expression(tokens.skip(index + 1)));
                Flags::empty()
            }
            word => builtins::get_keyword_flags(word),
        }
    }

    fn scan_dynamic_sql(&mut self, expression: Tokens<'_>) {
        match dynamic_sql::build_template(expression) {
            Some(template) => self.scan_code(&template, Language::Sql, expression.options),
            None => self.effects.flags |= Flags::WORST_CASE,
        }
    }

    /// `flags` are those of the statement's own keywords.
    fn scan_name(&mut self, tokens: Tokens<'_>, index: usize, flags: Flags) {
        let (name, previous) = (tokens.name(index), tokens.previous(index));
        let is_computed = memmem::find(&name, Reference::COMPUTED_NAME)
            .filter(|_| self.nesting > 0)
            .is_some();
        let name = if is_computed {
            Reference::COMPUTED_NAME
        } else {
            &*name
        };
        let mut add = |usage| self.references.push(tokens.to_reference(name, usage));
        add(Usage::Read);
        if flags.contains(Flags::WRITES) {
            add(Usage::Write);
        }
        if is_cast_type(tokens, index) {
            add(Usage::Cast);
        }
        if flags.intersects(Flags::DDL) {
            add(Usage::Call);
        }
        match name {
            b"pg_temp" => self.effects.flags |= Flags::USES_TEMP_SCHEMA,
            b"pg_settings" if flags.contains(Flags::WRITES) => {
                self.effects.flags |= Flags::HIDES_PARSE_SETTING
            }
            _ => {}
        }
        // `(value).name` and `$1.name` call a function with one argument.
        let receiver = index.wrapping_sub(2);
        let is_field_call = previous == b"."
            && (matches!(tokens.text(receiver), b")" | b"]")
                || tokens.kind(receiver) == Some(TokenKind::Parameter));
        if is_field_call {
            self.scan_call(name, tokens, None);
        } else if tokens.text(index + 1) == b"(" && !is_relation_with_columns(tokens, index) {
            self.depends_on_settings |= previous == b".";
            self.scan_call(name, tokens, Some(tokens.skip(index + 2)));
        }
    }

    fn scan_call(&mut self, name: &[u8], tokens: Tokens<'_>, arguments: Option<Tokens<'_>>) {
        self.references.push(tokens.to_reference(name, Usage::Call));
        let literal = || {
            arguments?
                .decode_literal_argument()
                .map(|text| text.to_ascii_lowercase())
        };
        let split_arguments = || {
            arguments
                .map(|tokens| tokens.split(b",").0)
                .unwrap_or_default()
        };
        match name {
            b"set_config" => self.add_hidden_setting(literal().as_deref()),
            b"current_setting" => self.add_setting_read(literal().as_deref()),
            Reference::COMPUTED_NAME => self.effects.flags |= Flags::WORST_CASE,
            _ if builtins::reads_computed_relation(name) => {
                self.references
                    .push(tokens.to_reference(Reference::COMPUTED_NAME, Usage::Read));
                self.effects.flags |= Flags::READS_DATA | Flags::CALLS_UNKNOWN_FUNCTION;
            }
            _ if let Some(index) =
                builtins::find_query_argument(name, || split_arguments().len()) =>
            {
                match split_arguments()
                    .get(index)
                    .and_then(Tokens::decode_literal_argument)
                {
                    Some(query) => self.scan_code(&query, Language::Sql, tokens.options),
                    None => self.effects.flags |= Flags::WORST_CASE,
                }
            }
            _ => {
                let flags = builtins::get_function_flags(name);
                if flags.is_none() {
                    self.required_names
                        .push(tokens.to_reference(name, Usage::Call));
                }
                self.effects.flags |= flags.unwrap_or(Flags::CALLS_UNKNOWN_FUNCTION)
            }
        }
    }

    fn scan_string(&mut self, content: &[u8]) {
        // Dates, arrays, money, XML and backslashes are read according to settings.
        self.depends_on_settings |= content
            .iter()
            .any(|byte| byte.is_ascii_digit() || b"\\{<".contains(byte));
        self.has_relative_time |= content
            .split(|byte| !byte.is_ascii_alphabetic())
            .any(|word| {
                matches!(word.len(), 3 | 5 | 8 | 9)
                    && ["now", "today", "tomorrow", "yesterday"]
                        .iter()
                        .any(|time| word.eq_ignore_ascii_case(time.as_bytes()))
            });
    }

    /// `name` is lowercase, or `None` if it is computed.
    pub fn add_hidden_setting(&mut self, name: Option<&[u8]>) {
        let kind = name
            .filter(|name| !is_computed_setting(name))
            .map_or(SettingKind::Unresettable, SettingKind::of);
        self.effects.flags |= kind.get_hidden_flags();
        if let SettingKind::Custom(name) = kind {
            self.effects.add_set(&name);
        } else if name == Some(b"temp_buffers") {
            self.effects.flags |= Flags::OBSERVES_TEMP_SCHEMA;
        }
    }

    fn add_setting_read(&mut self, name: Option<&[u8]>) {
        self.effects.flags |= Flags::READS_SESSION;
        match name.filter(|name| !is_computed_setting(name)) {
            None => self.effects.flags |= Flags::READS_ANY_CUSTOM_SETTING,
            // A name that is not tracked is never left on a connection.
            Some(name) if name.contains(&b'.') => {
                CustomSetting::new(name).inspect(|name| _ = self.effects.add_read(name));
            }
            Some(_) => {}
        }
    }
}

fn is_computed_setting(name: &[u8]) -> bool {
    memmem::find(name, Reference::COMPUTED_NAME).is_some()
}

pub(super) fn is_command_start(tokens: Tokens<'_>, index: usize, language: Language) -> bool {
    index == 0
        || (language == Language::Plpgsql
            && matches!(
                tokens.previous(index),
                b"begin" | b"then" | b"else" | b"loop"
            ))
}

/// The index of the first part of the qualified name that ends at `index`.
fn find_name_start(tokens: Tokens<'_>, index: usize) -> usize {
    // A name has at most three parts.
    (0..2).fold(index, |start, _| {
        if tokens.previous(start) == b"." && start >= 2 {
            start - 2
        } else {
            start
        }
    })
}

fn is_cast_type(tokens: Tokens<'_>, index: usize) -> bool {
    match tokens.previous(find_name_start(tokens, index)) {
        b"::" => true,
        b"as" => matches!(tokens.text(index + 1), b")" | b"[" | b"array"),
        _ => tokens.kind(index + 1) == Some(TokenKind::String),
    }
}

/// Whether DDL creates, drops, renames or retypes the relation or column at `index`. It may match other names too.
fn is_redefined_name(tokens: Tokens<'_>, index: usize) -> bool {
    let name_start = find_name_start(tokens, index);
    // At most four words precede the name, as in COLUMN IF NOT EXISTS. A longer search would be quadratic.
    let is_modifier = |distance: &usize| {
        matches!(
            tokens.text(name_start.wrapping_sub(*distance)),
            b"if" | b"not" | b"exists" | b"only" | b"column" | b"attribute"
        )
    };
    let start = name_start - (1..=4).take_while(is_modifier).count();
    let next = [1, 2].map(|distance| tokens.text(index + distance));
    tokens.is_name(index)
        && match (tokens.previous(start), next) {
            (_, [b"type", _] | [b"set", b"data" | b"schema"] | [b"rename", b"to"]) => true,
            (b"table" | b"view", _) => tokens.text(start.wrapping_sub(2)) != b"alter",
            (b"drop" | b"rename" | b"to", _) => true,
            (b"into", _) => tokens.text(start.wrapping_sub(2)) != b"insert",
            (b",", _) => tokens.text(0) == b"drop",
            _ => false,
        }
}

/// `INSERT INTO name (columns)` is no call.
fn is_relation_with_columns(tokens: Tokens<'_>, index: usize) -> bool {
    matches!(
        tokens.previous(find_name_start(tokens, index)),
        b"into" | b"table" | b"references"
    )
}

/// The command string of a PL/pgSQL EXECUTE.
fn find_execute_expression(tokens: Tokens<'_>) -> Tokens<'_> {
    let is_end = |index| {
        matches!(
            tokens.text(index),
            b"into" | b"using" | b"loop" | b"execute"
        )
    };
    tokens.slice(
        0..(0..tokens.len())
            .find(|&index| is_end(index))
            .unwrap_or(tokens.len()),
    )
}

/// The custom settings that a function sets whenever it returns without an error.
pub(super) fn find_unconditional_sets(body: &[u8], options: ScanOptions) -> Vec<CustomSetting> {
    let (mut script, mut names) = (Script::new(body, options), Vec::new());
    let (mut depth, mut may_have_returned) = (0_usize, false);
    while let Some(tokens) = script.next_statement() {
        let prefix = (0..)
            .find(|&index| !matches!(tokens.text(index), b"begin" | b"atomic"))
            .unwrap_or(0);
        let statement = tokens.skip(prefix);
        match statement.text(0) {
            _ if depth > 0 || may_have_returned => {}
            b"perform" | b"select" | b"return" => {
                let calls = commands::parse_set_config_calls(statement.skip(1));
                names.extend(commands::find_custom_names(&calls.unwrap_or_default()));
            }
            b"set" => {
                let name =
                    commands::parse_set_target(statement).filter(|(name, _)| name.contains(&b'.'));
                names.extend(name.and_then(|(name, _)| CustomSetting::new(&name)));
            }
            _ => {}
        }
        for index in 0..tokens.len() {
            match (tokens.previous(index), tokens.text(index)) {
                (b"exception", b"when") => return Vec::new(),
                (b"end", b"if" | b"loop" | b"case") => depth = depth.saturating_sub(1),
                (_, b"if" | b"loop") => depth += 1,
                (_, b"case") if is_command_start(tokens, index, Language::Plpgsql) => depth += 1,
                (_, b"return" | b"exit") => may_have_returned = true,
                _ => {}
            }
        }
    }
    names
}
