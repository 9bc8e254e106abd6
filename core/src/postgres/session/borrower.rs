//! What the current borrower has done to the session, and what earlier borrowers left in it.

use std::hash::{Hash, Hasher};

use serde::{Deserialize, Serialize};
use siphasher::sip::SipHasher13;

use super::column_types::ColumnTypes;
use super::parameters::ParameterStatuses;
use super::settings_log::{LoggedChange, SettingsLog};
use super::{Session, TransactionStatus};
use crate::io::clock::Timestamp;
use crate::postgres::analysis::{
    Argument, Catalog, Command, CustomSetting, Effects, Flags, Reference, SettingKind,
    StatementKind,
};
use crate::postgres::lexer;
use crate::postgres::protocol::{CommandTag, Params};
use crate::postgres::request::Query;

/// A connection with more custom settings than this is retired.
const MAX_DEFINED_SETTINGS: usize = 64;
/// The same for the names that were used before the catalog was loaded.
const MAX_UNRESOLVED_REFERENCES: usize = 16_384;

const DISCARD_SETTINGS: &[u8] = b"SET SESSION AUTHORIZATION DEFAULT; RESET ALL";

/// Returns a row if the transaction has written.
pub(super) const WRITE_CHECK: &[u8] =
    b"SELECT WHERE pg_catalog.txid_current_if_assigned() IS NOT NULL";

/// The settings under which functions' plans were made.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum PlanSettings {
    #[default]
    NoPlans,
    Uniform([u64; 2]),
    Mixed,
}

impl PlanSettings {
    pub fn merge(self, other: Self) -> Self {
        match (self, other) {
            (Self::NoPlans, settings) | (settings, Self::NoPlans) => settings,
            _ if self == other => self,
            _ => Self::Mixed,
        }
    }
}

/// The logical session. The reset replaces it with the default.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct BorrowerState {
    pub settings: SettingsLog,
    /// The union of its statements' flags.
    pub flags: Flags,
    /// The flags that apply to all its later statements, as it created objects that have them.
    pub sticky_flags: Flags,
    /// The custom settings that it has certainly set.
    pub defined_settings: Vec<CustomSetting>,
    /// The custom settings that it may have set, and no earlier borrower had.
    pub own_settings: Vec<CustomSetting>,
    pub has_session_settings: bool,
    /// It ran statements while no catalog was available.
    pub has_unresolved_statements: bool,
    pub raises_isolation: bool,
    pub plan_settings: PlanSettings,
    /// The BEGIN of the open transaction.
    #[serde(with = "serde_bytes")]
    pub begin_sql: Vec<u8>,
    /// The union of the flags in the open transaction. A snapshot counts as `WRITES`.
    pub transaction_flags: Flags,
    /// The transaction has run a statement since the server last said that it had not written.
    pub needs_write_check: bool,
    /// The statements of the open transaction that were followed by that check.
    pub write_check_count: u8,
    /// What the server had reported before the borrower changed it.
    pub initial_parameters: Option<ParameterStatuses>,
    pub has_transaction_parameters: bool,
    pub has_sent_sql: bool,
    /// It has sent SQL other than deferred commands.
    pub has_sent_request: bool,
    /// A guard failed on its previous connection, so its request waits for every command.
    pub is_retrying: bool,
    /// It knows the backend's pid or the socket from the driver.
    pub is_observed: bool,
    /// The flags whose state the server has shown to be gone.
    pub released_flags: Flags,
    pub may_have_released: bool,
    /// It advanced a sequence in a statement that could not return the value, which pins until then.
    pub sequence_pin_end: Option<Timestamp>,
    /// It advanced a sequence on an earlier connection.
    pub has_lost_sequences: bool,
    pub column_types: ColumnTypes,
    /// When it last ran a statement that was analyzed with a stale catalog.
    pub unverified_at: Timestamp,
}

/// State of the backend that no reset removes.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Residue {
    /// Once set, a custom setting reads `''` instead of NULL.
    pub defined_settings: Vec<CustomSetting>,
    pub has_temp_schema: bool,
    pub has_compiled_function: bool,
    pub has_copied_column_type: bool,
    pub plan_settings: PlanSettings,
    pub is_unresettable: bool,
    /// The names that statements used while no catalog was available.
    pub unresolved_references: Vec<Reference>,
    pub has_unknown_call: bool,
    pub has_run_sql: bool,
}

impl Residue {
    /// `flags` are those of statements that an earlier borrower ran.
    pub fn record_compilation(&mut self, flags: Flags) {
        self.has_compiled_function |= flags.contains(Flags::COMPILES_FUNCTION);
        self.has_copied_column_type |= flags.contains(Flags::COPIES_COLUMN_TYPE);
        // A definition that was temporary or rolled back leaves no trace in the catalog's fingerprint.
        self.is_unresettable |= flags.contains(Flags::COMPILES_FUNCTION)
            && flags.intersects(Flags::ALTERS_TYPE | Flags::REDEFINES_COPIED_COLUMN);
    }
}

/// The value of a parameter is that of its text or binary form, and a NULL is a NUL byte.
fn resolve_argument<'a>(argument: &'a Argument, params: &'a Params) -> &'a [u8] {
    match argument {
        Argument::Text(text) => text,
        Argument::Parameter(index) => params
            .iter()
            .nth(*index)
            .and_then(|(_, value)| value)
            .unwrap_or(b"\0"),
    }
}

/// Reads a boolean that the server has accepted.
fn is_true(value: &[u8]) -> bool {
    matches!(
        value.trim_ascii(),
        [1] | [b't' | b'T' | b'y' | b'Y' | b'1', ..] | [b'o' | b'O', b'n' | b'N']
    )
}

/// What a request can do, given its parameters and the catalog.
#[derive(Default)]
pub(super) struct RequestEffects {
    pub effects: Effects,
    /// The custom settings that it has certainly set if it succeeds.
    pub defines: Vec<CustomSetting>,
    pub changes_parse_setting: bool,
    pub raises_isolation: bool,
}

impl Session {
    pub(super) fn catalog(&self) -> Option<&Catalog> {
        self.catalog_link
            .snapshot
            .as_deref()
            .map(|snapshot| &snapshot.catalog)
    }

    /// Whether a request that starts now runs on the catalog that it was analyzed with.
    pub(super) fn is_catalog_current(&self, now: Timestamp) -> bool {
        self.catalog_link.is_fresh(now) || self.is_catalog_guarded()
    }

    pub(super) fn analyze_request(&self, query: &Query) -> RequestEffects {
        let summary = query.sql.summary();
        // The server rejects it without running it.
        if self.status == TransactionStatus::Failed
            && summary.statement_count == 1
            && !matches!(
                summary.kind,
                StatementKind::Commit | StatementKind::Rollback
            )
        {
            return RequestEffects::default();
        }
        let mut request = RequestEffects {
            effects: Catalog::resolve_statement(self.catalog(), summary),
            raises_isolation: summary.raises_isolation,
            ..RequestEffects::default()
        };
        request.effects.flags |= self.borrower.sticky_flags;
        for indexed in &summary.commands {
            // A second BEGIN can change the transaction's characteristics, and only one is replayed.
            if indexed.command == Command::Begin && self.status() != TransactionStatus::Idle {
                request.effects.flags |= Flags::WRITES;
            }
            let Command::Set(changes) = &indexed.command else {
                // After a failure in a script, it would not be certain.
                let names = self.get_defined_settings(&indexed.command);
                request
                    .defines
                    .extend_from_slice(if summary.statement_count == 1 {
                        names
                    } else {
                        &[]
                    });
                continue;
            };
            let is_certain = summary.statement_count == 1 || summary.is_replayable();
            for (params, change) in query
                .iter_params(indexed.index)
                .flat_map(|params| changes.iter().map(move |change| (params, change)))
            {
                let name = resolve_argument(&change.name, params).to_ascii_lowercase();
                match SettingKind::of(&name) {
                    SettingKind::Custom(name) if !request.effects.add_set(&name) => {}
                    SettingKind::Custom(name) if is_certain => request.defines.push(name),
                    SettingKind::Custom(_) => {}
                    SettingKind::Runtime => {}
                    SettingKind::Parse => request.changes_parse_setting = true,
                    kind @ SettingKind::Unresettable => {
                        request.effects.flags |= kind.get_hidden_flags()
                    }
                }
                if name == b"temp_buffers" {
                    request.effects.flags |= Flags::OBSERVES_TEMP_SCHEMA;
                }
                request.raises_isolation |=
                    name.ends_with(b"isolation") && matches!(change.value, Argument::Parameter(_));
            }
        }
        request
    }

    fn get_defined_settings<'a>(&'a self, command: &'a Command) -> &'a [CustomSetting] {
        match (command, self.catalog()) {
            (Command::Define(names), _) => names,
            (Command::Call(function), Some(catalog)) => catalog.get_unconditional_sets(*function),
            _ => &[],
        }
    }

    /// The settings under which a request's functions make their plans.
    pub(super) fn get_plan_settings(&self, request: &RequestEffects) -> PlanSettings {
        if !request.effects.flags.contains(Flags::RUNS_PLANS) {
            PlanSettings::NoPlans
        } else if request.changes_parse_setting
            || self.has_unknown_parse_settings(request)
            // A plan is not invalidated when a new relation precedes its own in the search path.
            || (self.borrower.flags | request.effects.flags).intersects(Flags::DDL)
        {
            PlanSettings::Mixed
        } else {
            PlanSettings::Uniform(self.get_settings_key())
        }
    }

    pub(super) fn has_unknown_parse_settings(&self, request: &RequestEffects) -> bool {
        (self.borrower.flags | request.effects.flags).contains(Flags::HIDES_PARSE_SETTING)
            || !self.borrower.settings.is_complete()
    }

    pub(super) fn get_settings_key(&self) -> [u64; 2] {
        [self.parameters().hash(), self.borrower.settings.hash()]
    }

    pub(super) fn may_use_snapshot(&self) -> bool {
        self.borrower.raises_isolation || self.login.uses_snapshot_isolation
    }

    /// Records what a request can do before it is sent, as it may do so and then fail.
    pub(super) fn record_request_start(
        &mut self,
        query: &Query,
        request: &RequestEffects,
        now: Timestamp,
    ) {
        let (summary, flags) = (query.sql.summary(), request.effects.flags);
        self.borrower.raises_isolation |= request.raises_isolation;
        self.borrower.plan_settings = self
            .borrower
            .plan_settings
            .merge(self.get_plan_settings(request));
        self.borrower.transaction_flags |= flags;
        self.record_column_type_effects(summary, flags);
        self.borrower.needs_write_check |= !summary.is_replayable();
        if self.may_use_snapshot() && summary.takes_snapshot() {
            self.borrower.transaction_flags |= Flags::WRITES;
        }
        // A failed statement's changes to settings are rolled back, so those are recorded at its end.
        self.borrower.flags |= flags - Flags::HIDES_SETTING;
        if flags.intersects(Flags::DDL | Flags::PREPARES) {
            self.borrower.sticky_flags |= flags & (Flags::FOLDS_STATE | Flags::RUNS_PLANS);
            self.cache.end_lock_epoch();
        }
        (self.residue.has_run_sql, self.borrower.has_sent_sql) = (true, true);
        self.record_pins(flags, summary.has_returning, now);
        self.record_residue(&request.effects);
        let is_unverified = self.login.is_shared
            && !summary.is_replayable()
            && !(self.is_catalog_current(now)
                && self
                    .catalog()
                    .is_some_and(|catalog| catalog.knows_all_names(summary)));
        if is_unverified {
            self.borrower.unverified_at = now;
        }
        if is_unverified || self.catalog().is_none() {
            self.borrower.has_unresolved_statements = true;
            self.residue.has_unknown_call |= flags.contains(Flags::CALLS_UNKNOWN_FUNCTION);
            let references = &mut self.residue.unresolved_references;
            for reference in &summary.references {
                match references.binary_search(reference) {
                    Err(index) if references.len() < MAX_UNRESOLVED_REFERENCES => {
                        references.insert(index, *reference)
                    }
                    Err(_) => self.residue.is_unresettable = true,
                    Ok(_) => {}
                }
            }
        }
    }

    pub(super) fn record_residue(&mut self, effects: &Effects) {
        let residue = &mut self.residue;
        residue.is_unresettable |= effects.flags.contains(Flags::UNRESETTABLE);
        for name in effects
            .sets
            .iter()
            .filter(|name| !self.login.defined_settings.contains(name))
        {
            if residue.defined_settings.len() == MAX_DEFINED_SETTINGS {
                residue.is_unresettable = true;
            } else if !residue.defined_settings.contains(name) {
                residue.defined_settings.push(name.clone());

                self.borrower.own_settings.push(name.clone());
            }
        }
    }

    /// Applies the `index`th completed statement of `query`, or its `index`th execution in a batch.
    pub(super) fn record_completion(&mut self, query: &Query, index: usize, tag: &CommandTag) {
        let params = query
            .get_execution(index)
            .map_or(&query.params, |(_, params)| params);
        let statement_index = if query.more_params.is_empty() {
            index
        } else {
            0
        };
        let commands = &query.sql.summary().commands;
        let found = commands
            .binary_search_by_key(&statement_index, |indexed| indexed.index)
            .ok();
        let command = found.map(|index| (&commands[index].command, &*commands[index].sql));
        let settings = &mut self.borrower.settings;
        match (command, tag.command()) {
            (Some((Command::Set(changes), sql)), tag) => {
                let secret = self.cache.secret;
                let changes = changes.iter().map(|change| {
                    let name = resolve_argument(&change.name, params).to_ascii_lowercase();
                    let mut hasher = SipHasher13::new_with_keys(secret[0], secret[1]);
                    (&name, resolve_argument(&change.value, params)).hash(&mut hasher);
                    let (kind, is_local) = (
                        SettingKind::of(&name),
                        is_true(resolve_argument(&change.is_local, params)),
                    );
                    self.borrower.has_session_settings |= !is_local;
                    let affects_parsing = kind == SettingKind::Parse;
                    if let SettingKind::Custom(name) = kind {
                        add_defined_setting(&mut self.borrower.defined_settings, &name);
                    }
                    LoggedChange {
                        name,
                        hash: hasher.finish(),
                        is_local,
                        affects_parsing,
                    }
                });
                // A replayed DISCARD ALL would prevent the next move.
                let is_discard = tag == "DISCARD ALL";
                settings.push_changes(
                    if is_discard { DISCARD_SETTINGS } else { sql },
                    params,
                    changes.collect(),
                );
                // A script is decoded before its first statement runs, but a replay has separate requests.
                if query.pipeline.is_none()
                    && found != Some(0)
                    && lexer::depends_on_dialect(sql)
                    && settings.has_uncommitted_dialect_change()
                {
                    settings.mark_incomplete();
                }
                if is_discard {
                    self.forget_prepared_statements();
                }
            }
            (Some((Command::Begin, sql)), _) => sql.clone_into(&mut self.borrower.begin_sql),
            (Some((Command::Savepoint(name), sql)), _) => settings.push_savepoint(sql, name),
            (Some((Command::Release(name), _)), _) => settings.release_savepoint(name),
            (Some((Command::RollbackTo(name), _)), _) => {
                settings.roll_back_to(name);
                self.cache.end_lock_epoch();
            }
            (Some((command, _)), _) => {
                for name in self.get_defined_settings(command).to_vec() {
                    add_defined_setting(&mut self.borrower.defined_settings, &name);
                }
            }
            (None, "COMMIT" | "PREPARE TRANSACTION") => {
                settings.commit();
                self.cache.end_lock_epoch();
            }
            (None, "ROLLBACK") => {
                settings.roll_back();
                self.cache.end_lock_epoch();
            }
            (None, _) if query.sql.as_bytes() == WRITE_CHECK && tag.rows() != Some(0) => {
                self.borrower.transaction_flags |= Flags::WRITES
            }
            (None, _) => {}
        }
    }

    /// `self.status` is the status after the request.
    pub(super) fn record_request_end(&mut self, query: &Query, flags: Flags, has_failed: bool) {
        // A script or a procedure can commit part of its work before it fails.
        let is_atomic = query.sql.summary().relations.is_some();
        if !has_failed || !is_atomic {
            self.borrower.flags |= flags;
        }
        self.borrower.column_types.is_use_unverified &= !has_failed;
        if flags.contains(Flags::PREPARES) {
            self.forget_prepared_statements();
        } else if flags.contains(Flags::CHANGES_CATALOG) {
            self.cache.clear();
        }
        if self.status != TransactionStatus::Open {
            self.cache.end_lock_epoch();
        }
        if self.status == TransactionStatus::Idle
            && self.deferred_begin.is_none()
            && !self.is_unsynced
        {
            self.borrower.has_transaction_parameters = false;
            self.borrower.transaction_flags = Flags::empty();
            (
                self.borrower.needs_write_check,
                self.borrower.write_check_count,
            ) = (false, 0);
            self.borrower.begin_sql.clear();
            match has_failed {
                true => self.borrower.settings.roll_back(),
                false => self.borrower.settings.commit(),
            }
        }
    }

    /// The server may have dropped or replaced any of rpool's prepared statements.
    fn forget_prepared_statements(&mut self) {
        self.borrower.flags |= Flags::PREPARES;
        self.cache.clear();
    }

    /// The committed changes to settings that this borrower has made.
    pub fn settings_log(&self) -> SettingsLog {
        self.borrower
            .settings
            .to_committed(self.borrower.flags.intersects(Flags::HIDES_SETTING))
    }
}

fn add_defined_setting(names: &mut Vec<CustomSetting>, name: &CustomSetting) {
    // Past the limit the connection is retired, and has only this borrower's settings.
    if names.len() <= MAX_DEFINED_SETTINGS && !names.contains(name) {
        names.push(name.clone());
    }
}
