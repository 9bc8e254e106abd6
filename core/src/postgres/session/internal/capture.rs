//! What a capture of the borrower's session state needs to read, and the SQL that restores it.

use std::fmt::Write;

use super::{Mode, sql};
use crate::postgres::analysis::{Catalog, CustomSetting, Effects, Flags};
use crate::postgres::session::{Session, SettingsLog};
use crate::postgres::sql::Sql;

pub(crate) enum CapturePlan {
    /// The session has state that another connection cannot reproduce.
    Unrestorable,
    /// The settings log has every change.
    UseLog,
    ReadValues(Sql, SettingValues),
}

/// Converts the rows of the settings query to statements that the settings log records.
pub(crate) struct SettingValues {
    /// Custom settings that an earlier borrower set. For these, `''` means unset.
    inherited_names: Vec<CustomSetting>,
    script: String,
}

impl SettingValues {
    /// The arguments are hexadecimal UTF-8. Returns `None` if one is malformed.
    pub fn add_row(&mut self, name: &[u8], value: &[u8]) -> Option<()> {
        let decode = |digits| String::from_utf8(hex::decode(digits).ok()?).ok();
        let (name, value) = (decode(name)?, decode(value)?);
        let is_inherited = |inherited: &CustomSetting| inherited.as_str() == name;
        if value.is_empty() && self.inherited_names.iter().any(is_inherited) {
            return Some(());
        }
        let (name, value) = (quote_ascii(&name), quote_ascii(&value));
        write!(
            self.script,
            "; SELECT pg_catalog.set_config({name}, {value}, false)"
        )
        .ok()
    }

    pub fn build_script(&self) -> Sql {
        Sql::trusted(self.script.as_bytes())
    }
}

/// A literal with the same value under any `client_encoding` and `standard_conforming_strings`.
fn quote_ascii(text: &str) -> String {
    let escaped: String = text
        .chars()
        .map(|character| match character {
            '\'' => "''".into(),
            ' '..='~' if character != '\\' => character.to_string(),
            _ => format!("\\U{:08X}", u32::from(character)),
        })
        .collect();
    let prefix = if escaped.contains('\\') { "E" } else { "" };
    format!("{prefix}'{escaped}'")
}

impl Session {
    pub(crate) fn has_catalog(&self) -> bool {
        self.catalog().is_some()
    }

    /// `repeated_flags` are those of the statements that will run again, and `statements` are the
    /// others. They are resolved again, as the catalog may be newer than when they ran.
    pub(crate) fn plan_capture(&self, statements: &[Sql], repeated_flags: Flags) -> CapturePlan {
        let borrower = &self.borrower;
        let mut effects = Effects {
            flags: borrower.flags - repeated_flags,
            ..Effects::default()
        };
        for summary in statements.iter().map(Sql::summary) {
            if !summary.is_replayable() && !self.has_catalog() {
                return CapturePlan::Unrestorable;
            }
            let resolved = Catalog::resolve_statement(self.catalog(), summary);
            effects.merge(&resolved);
        }
        let flags = effects.flags;
        if flags.intersects(Flags::SESSION_STATE - Flags::HIDES_SETTING) {
            return CapturePlan::Unrestorable;
        }
        if !flags.intersects(Flags::HIDES_SETTING) {
            return CapturePlan::UseLog;
        }
        // Behind a proxy, the settings query could run on another backend.
        if self.login.mode == Mode::Proxied {
            return CapturePlan::Unrestorable;
        }
        let mut names = [
            &*effects.sets,
            &borrower.defined_settings,
            &self.residue.defined_settings,
            &self.login.defined_settings,
        ]
        .concat();
        names.sort_unstable();
        names.dedup();
        let mut inherited_names = self.residue.defined_settings.clone();
        inherited_names.retain(|name| {
            !borrower.defined_settings.contains(name) && !borrower.own_settings.contains(name)
        });
        let values = SettingValues {
            inherited_names,
            // The login role may have privileges that the current role, which is set last, lacks.
            script: "RESET SESSION AUTHORIZATION; SET ROLE NONE".into(),
        };
        let query = Sql::trusted(sql::build_login_settings_query(&names).as_bytes());
        CapturePlan::ReadValues(query, values)
    }

    /// The settings log, once the [`CapturePlan`] has been carried out. `None` if it is incomplete.
    pub(crate) fn get_captured_settings(&self) -> Option<SettingsLog> {
        Some(self.borrower.settings.to_committed(false)).filter(SettingsLog::is_complete)
    }
}
