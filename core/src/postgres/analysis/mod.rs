//! Statement analysis: what can a statement do to its session, directly or through what it names?
//!
//! It is lexical and conservative. [`Summary`] holds what a SQL text shows by itself, and the names
//! that it refers to. [`Catalog`] holds the effects of each name in a database.

mod builtins;
mod catalog;
mod catalog_builder;
mod commands;
mod dynamic_sql;
mod effects;
mod names;
mod relations;
mod scan;
mod summary;
mod test_switch;
#[cfg(test)]
mod tests;
mod tokens;

pub(crate) use self::catalog::Catalog;
pub(crate) use self::catalog_builder::CatalogBuilder;
pub(crate) use self::commands::{Argument, Command, SettingChange, SettingKind, StatementKind};
pub(crate) use self::effects::{CustomSetting, Effects, Flags};
pub(crate) use self::names::{CopiedColumn, Reference};
pub(crate) use self::summary::Summary;
pub(crate) use self::test_switch::is_disabled_for_test;
pub(crate) use self::tokens::ScanOptions;
