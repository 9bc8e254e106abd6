//! The statements that the logical session follows: settings, savepoints and transaction control.

use super::effects::{CustomSetting, Flags};
use super::names::{Reference, Usage};
use super::tokens::Tokens;
use crate::postgres::lexer::TokenKind;

/// What a statement's first words say that it is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum StatementKind {
    /// A query or DML.
    Plain,

    Copy,
    Fetch,
    Begin,
    /// COMMIT, END or PREPARE TRANSACTION.
    Commit,
    Rollback,
    /// CREATE, DROP or ALTER DATABASE, which other sessions can block.
    Database,
    #[default]
    Other,
}

impl StatementKind {
    pub(super) fn of(tokens: Tokens<'_>) -> Self {
        let start = (0..).find(|&index| tokens.text(index) != b"(").unwrap_or(0);
        match (tokens.text(start), tokens.text(start + 1)) {
            (
                b"select" | b"insert" | b"update" | b"delete" | b"with" | b"values" | b"table"
                | b"merge",
                _,
            ) => Self::Plain,
            (b"copy", _) => Self::Copy,
            (b"fetch", _) => Self::Fetch,
            (b"begin" | b"start", _) => Self::Begin,
            (b"commit" | b"end", _) | (b"prepare", b"transaction") => Self::Commit,
            (b"rollback" | b"abort", _) => Self::Rollback,
            (b"create" | b"drop" | b"alter", b"database") => Self::Database,
            _ => Self::Other,
        }
    }
}

/// How a setting affects the session.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SettingKind {
    Custom(CustomSetting),
    /// It affects neither parsing nor planning.
    Runtime,
    /// It can change what a SQL text means, so it is part of the statement cache's key.
    Parse,
    Unresettable,
}

impl SettingKind {
    /// `name` is lowercase.
    pub fn of(name: &[u8]) -> Self {
        match name {
            b"seed" => Self::Unresettable,
            // These apply when a function is compiled, which happens once for each backend.
            _ if name.starts_with(b"plpgsql.") => Self::Unresettable,
            _ if name.contains(&b'.') => {
                CustomSetting::new(name).map_or(Self::Unresettable, Self::Custom)
            }
            b"application_name"
            | b"statement_timeout"
            | b"lock_timeout"
            | b"transaction_timeout"
            | b"idle_in_transaction_session_timeout"
            | b"synchronous_commit"
            | b"transaction"
            | b"constraints" => Self::Runtime,
            _ => Self::Parse,
        }
    }

    /// The flags for a change that the settings log does not record.
    pub fn get_hidden_flags(&self) -> Flags {
        match self {
            Self::Custom(_) | Self::Runtime => Flags::HIDES_OTHER_SETTING,
            Self::Parse => Flags::HIDES_PARSE_SETTING,
            Self::Unresettable => Flags::HIDES_PARSE_SETTING | Flags::UNRESETTABLE,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Argument {
    Text(Box<[u8]>),
    /// A zero-based index.
    Parameter(usize),
}

impl Argument {
    fn parse(tokens: Tokens<'_>) -> Option<Self> {
        let is_plain_cast = matches!(
            tokens.text(tokens.len().wrapping_sub(1)),
            b"text" | b"varchar" | b"bool" | b"boolean"
        );
        if tokens.count_scalar_tokens() != tokens.len() || (tokens.len() > 1 && !is_plain_cast) {
            return None;
        }
        match (tokens.kind(0)?, tokens.text(0)) {
            (TokenKind::String | TokenKind::Number, _) => Some(Self::Text(tokens.decode(0).into())),
            // No string contains a NUL byte.
            (TokenKind::Word, b"null") => Some(Self::Text(b"\0".as_slice().into())),
            (TokenKind::Word, word @ (b"true" | b"false")) => Some(Self::Text(word.into())),
            (TokenKind::Parameter, [_, digits @ ..]) => {
                let number: usize = str::from_utf8(digits).ok()?.parse().ok()?;
                number.checked_sub(1).map(Self::Parameter)
            }
            _ => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SettingChange {
    pub name: Argument,
    pub value: Argument,
    pub is_local: Argument,
}

impl SettingChange {
    /// The name in `RESET ALL` and `DISCARD ALL`.
    pub const ALL: &[u8] = b"*";
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Command {
    /// A statement whose only effect is these changes.
    Set(Vec<SettingChange>),
    /// A statement that certainly sets these settings, to values that rpool cannot see.
    Define(Vec<CustomSetting>),
    /// A statement that consists of one call.
    Call(Reference),
    Begin,
    Savepoint(Box<[u8]>),
    Release(Box<[u8]>),
    RollbackTo(Box<[u8]>),
}

impl Command {
    pub(super) fn parse(tokens: Tokens<'_>) -> Option<Self> {
        let savepoint_name = || {
            let last = tokens.len() - 1;
            let name = if tokens.kind(last) == Some(TokenKind::Word) {
                tokens.name(last)
            } else {
                tokens.decode(last)
            };
            name.iter()
                .copied()
                .take(super::names::MAX_NAME_BYTES)
                .collect()
        };
        Some(match tokens.text(0) {
            // The value may be a local one, which a replay would lack.
            b"set" if tokens.previous(tokens.len() - 1) == b"from" => return None,
            b"select" if tokens.contains(b"into") => return None,
            b"set" | b"reset" | b"discard" => {
                let (name, is_local) = parse_set_target(tokens)?;
                let is_local: &[u8] = if is_local { b"true" } else { b"false" };
                let [name, value, is_local] =
                    [&name, tokens.source(), is_local].map(|text| Argument::Text(text.into()));
                Self::Set(vec![SettingChange {
                    name,
                    value,
                    is_local,
                }])
            }
            b"select" | b"call" => return Self::parse_calls(tokens.skip(1)),
            b"begin" | b"start" => Self::Begin,
            b"savepoint" => Self::Savepoint(savepoint_name()),
            b"release" => Self::Release(savepoint_name()),
            b"rollback" if tokens.contains(b"to") => Self::RollbackTo(savepoint_name()),
            _ => return None,
        })
    }

    fn parse_calls(tokens: Tokens<'_>) -> Option<Self> {
        let tokens = if tokens.text(0) == b"*" && tokens.text(1) == b"from" {
            tokens.skip(2)
        } else {
            tokens
        };
        if tokens.text(tokens.find_name_end(0) + 1) != b"(" {
            return None;
        }
        let Some(calls) = parse_set_config_calls(tokens) else {
            let (name, _, rest) = tokens.split_call()?;
            return is_alias(rest).then(|| Self::Call(tokens.to_reference(&name, Usage::Call)));
        };
        let changes = calls.iter().map(|call| {
            let [name, value, is_local] = call.map(Argument::parse);
            Some(SettingChange {
                name: name?,
                value: value?,
                is_local: is_local?,
            })
        });
        Some(
            changes
                .collect::<Option<_>>()
                .map_or_else(|| Self::Define(find_custom_names(&calls)), Self::Set),
        )
    }
}

/// Whether the tokens after a select item are nothing, or only its alias.
fn is_alias(tokens: Tokens<'_>) -> bool {
    tokens.len() <= 1 || (tokens.len() == 2 && matches!(tokens.text(0), b"as" | b"into"))
}

/// The arguments of each item, if a select list consists of `set_config` calls and nothing follows it.
pub(super) fn parse_set_config_calls(tokens: Tokens<'_>) -> Option<Vec<[Tokens<'_>; 3]>> {
    let calls = tokens.split(b",").0.into_iter().map(|item| {
        let (name, arguments, rest) = item.split_call()?;
        let is_builtin = item.find_name_end(0) == 0 || *item.name(0) == *b"pg_catalog";
        (*name == *b"set_config" && is_builtin && is_alias(rest))
            .then(|| arguments.try_into().ok())?
    });
    calls.collect()
}

pub(super) fn find_custom_names(calls: &[[Tokens<'_>; 3]]) -> Vec<CustomSetting> {
    let names = calls
        .iter()
        .filter_map(|[name, ..]| name.decode_literal_argument());
    names
        .filter(|name| name.contains(&b'.'))
        .filter_map(|name| CustomSetting::new(&name))
        .collect()
}

/// The lowercase name that a SET, RESET, SHOW or DISCARD ALL refers to, and whether it is local.
pub(super) fn parse_set_target(tokens: Tokens<'_>) -> Option<(Vec<u8>, bool)> {
    let has_scope = match (tokens.text(1), tokens.text(2)) {
        (_, b"." | b"=" | b"to" | b"authorization" | b"characteristics") => false,
        (scope, _) => matches!(scope, b"local" | b"session"),
    };
    let (is_local, rest) = (
        has_scope && tokens.text(1) == b"local",
        tokens.skip(1 + usize::from(has_scope)),
    );
    let name: &[u8] = match (tokens.text(0), rest.text(0), rest.text(1)) {
        (b"reset" | b"discard", b"all", _) => SettingChange::ALL,
        (b"discard", ..) => return None,
        (_, _, b".") => {
            let parts = (0..=rest.find_name_end(0)).map(|index| rest.name(index));
            return Some((parts.collect::<Vec<_>>().concat(), is_local));
        }
        (_, word @ (b"transaction" | b"constraints"), _) => return Some((word.to_vec(), true)),
        (_, b"time", b"zone") => b"timezone",
        (_, b"names", _) => b"client_encoding",
        (_, b"schema", _) => b"search_path",
        (_, b"xml", b"option") => b"xmloption",
        (_, b"session", b"authorization") => b"session_authorization",
        (_, b"session", b"characteristics") => b"characteristics",
        _ => {
            return rest
                .is_name(0)
                .then(|| (rest.name(0).into_owned(), is_local));
        }
    };
    Some((name.to_vec(), is_local))
}
