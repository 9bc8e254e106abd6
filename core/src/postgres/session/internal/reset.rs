//! The reset, which undoes a borrower's changes, and the liveness check.

use std::time::Duration;

use super::{GuardedCommand, Mode, Step, Terminator, sql};
use crate::io::clock::Timestamp;
use crate::postgres::analysis::{Catalog, Flags};
use crate::postgres::session::borrower::PlanSettings;
use crate::postgres::session::{Session, TransactionStatus};
use crate::postgres::sql::Sql;

const PERIODIC_CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// The settings that affect an idle backend, or that other sessions can see.
const OBSERVABLE_SETTINGS: [&[u8]; 3] = [
    b"application_name",
    b"idle_session_timeout",
    b"session_authorization",
];
const RESET_ASSERTION_ID: u32 = sql::RESET.len() as u32;
const FIRST_COMMAND_ID: u32 = RESET_ASSERTION_ID + 1;

/// Why no reset can make a session fresh.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Retirement {
    Unresettable,
    CatalogChanged,
    /// The borrower left state behind a proxy, where a reset could reach another client.
    StateBehindProxy,
}

impl Session {
    pub(crate) fn find_retirement(&self) -> Option<Retirement> {
        let has_state = self.borrower.has_session_settings
            || self.borrower.flags.intersects(Flags::SESSION_STATE);
        match self.login.mode {
            _ if self.catalog_link.is_outdated => Some(Retirement::CatalogChanged),
            Mode::Proxied if has_state || self.residue.is_unresettable => {
                Some(Retirement::StateBehindProxy)
            }
            _ => self
                .residue
                .is_unresettable
                .then_some(Retirement::Unresettable),
        }
    }

    /// Rolls back, and undoes all that the borrower did to the session.
    pub fn reset(&mut self, init_sql: Option<&Sql>, now: Timestamp) {
        let can_guard = self.can_guard() && self.internal.is_reset_verified && init_sql.is_none();
        let borrower = std::mem::take(&mut self.borrower);
        self.deferred_begin = None;
        self.deferred_savepoints.clear();
        self.abandon_catalog_load();
        let has_guard_failed = std::mem::take(&mut self.internal.guard.has_failed);
        if !(borrower.has_sent_sql || has_guard_failed) {
            // Nothing can have changed.
            return self.notifications.clear();
        }
        let mut flags = borrower.flags;
        if borrower.has_unresolved_statements && self.catalog().is_none() {
            flags |= Flags::WORST_CASE - Flags::CHANGES_CATALOG;
        }
        if let Some(summary) = init_sql.map(Sql::summary) {
            let effects = Catalog::resolve_statement(self.catalog(), summary);
            flags |=
                effects.flags & (Flags::PREPARES | Flags::USES_TEMP_SCHEMA | Flags::FOLDS_STATE);
        }
        self.residue.plan_settings = match flags.contains(Flags::FOLDS_STATE) {
            true => PlanSettings::NoPlans,
            false => self.residue.plan_settings.merge(borrower.plan_settings),
        };
        self.residue.record_compilation(borrower.flags);
        self.notifications.clear();
        self.cache.end_lock_epoch();
        let is_in_transaction = self.status != TransactionStatus::Idle;
        let rollback = is_in_transaction.then_some("ROLLBACK");
        let discard_plans = flags
            .contains(Flags::FOLDS_STATE)
            .then_some("DISCARD PLANS");
        if discard_plans.is_some() {
            self.cache.sentinel.invalidate();
        }
        if self.login.mode == Mode::Proxied {
            // If these run on another client's backend, they only remove leftovers there.
            let discard_sequences = flags
                .contains(Flags::ADVANCES_SEQUENCE)
                .then_some("DISCARD SEQUENCES");
            for command in [rollback, discard_sequences, discard_plans]
                .into_iter()
                .flatten()
            {
                self.write_step(Step::Cleanup, command.as_bytes());
            }
        } else {
            let may_wait = borrower.raises_isolation
                || self.login.uses_snapshot_isolation
                || flags.contains(Flags::HIDES_PARSE_SETTING);
            let isolation = may_wait.then_some(sql::USE_READ_COMMITTED);
            self.residue.has_temp_schema |= borrower.flags.contains(Flags::USES_TEMP_SCHEMA);
            // Otherwise nobody else can observe the session, so the reset can share the next write.
            let needs_flush = is_in_transaction
                || OBSERVABLE_SETTINGS
                    .iter()
                    .any(|name| borrower.settings.sets(name))
                || !(Flags::READ_ONLY | Flags::WRITES | Flags::ADVANCES_SEQUENCE).contains(flags)
                || borrower.is_observed;
            let terminator = if needs_flush {
                Terminator::Sync
            } else {
                Terminator::RemovableSync
            };
            self.write_reset(
                [rollback, isolation, discard_plans],
                flags,
                can_guard.then_some(terminator),
                now,
            );
            if self.internal.are_all_guarded() {
                let guard = &mut self.internal.guard;
                guard.parameters = borrower.initial_parameters.or(guard.parameters.take());
                guard.needs_flush = needs_flush;
                self.status = TransactionStatus::Idle;
            }
            self.finish_reset(init_sql, now);
        }
        if self.catalog().is_some()
            && (flags.contains(Flags::CHANGES_CATALOG) || self.catalog_link.is_fingerprint_due(now))
        {
            self.write_catalog_queries(false, false, now);
        }
        self.internal.guard.needs_flush |= !self.internal.are_all_guarded();
    }

    /// With a `terminator`, the reset is guarded if its commands allow that.
    fn write_reset(
        &mut self,
        preamble: [Option<&str>; 3],
        flags: Flags,
        terminator: Option<Terminator>,
        now: Timestamp,
    ) {
        let discards_temp = self.residue.has_temp_schema || flags.contains(Flags::USES_TEMP_SCHEMA);
        let deallocates = flags.contains(Flags::PREPARES);
        if deallocates {
            self.cache.clear();
            self.internal.prepared_fingerprints = Default::default();
            (
                self.internal.is_reset_prepared,
                self.internal.is_guarded_reset_prepared,
            ) = (false, false);
        }
        let cleanup = [
            discards_temp.then_some("DISCARD TEMP"),
            deallocates.then_some("DEALLOCATE ALL"),
        ];
        let commands = preamble.into_iter().chain(cleanup).flatten();
        let terminator = terminator
            .filter(|_| !discards_temp && !deallocates && self.login.restore_sql.is_empty());
        let assertion = (terminator.is_some() && !self.internal.is_guarded_reset_prepared)
            .then(|| sql::build_reset_assertion(&self.login.role))
            .flatten();
        if let Some(terminator) = terminator
            && (self.internal.is_guarded_reset_prepared || assertion.is_some())
        {
            return self.write_guarded(GuardedCommand::Reset, terminator, |session| {
                session.write_reset_commands(commands);
                if let Some(assertion) = assertion {
                    session.prepare_statements(RESET_ASSERTION_ID, [assertion.as_bytes()]);
                    session.prepare_statements(FIRST_COMMAND_ID, sql::TRANSACTION_COMMANDS);
                    session.internal.is_guarded_reset_prepared = true;
                }
                session
                    .write_buffer
                    .run_prepared(&session.cache.name(RESET_ASSERTION_ID));
            });
        }
        self.last_alive = now;
        let preamble_count = commands.clone().count() as u8;
        self.write_reset_commands(commands);
        self.write_buffer
            .run_prepared(&self.cache.name(RESET_ASSERTION_ID - 1));
        self.write_buffer.sync();
        self.internal.steps.push_back(Step::Reset {
            preamble_count,
            completed_count: 0,
            discards_temp,
        });
        if !self.login.restore_sql.is_empty() {
            self.write_buffer.query(self.login.restore_sql.as_bytes());
            self.internal.steps.push_back(Step::Cleanup);
        }
    }

    /// Writes `preamble`, and all of the reset but its last statement.
    fn write_reset_commands<'a>(&mut self, preamble: impl Iterator<Item = &'a str>) {
        preamble.for_each(|command| self.write_buffer.run_unnamed(command.as_bytes()));
        self.prepare_reset();
        self.cache.write_closes(&mut self.write_buffer);
        for id in 0..RESET_ASSERTION_ID - 1 {
            self.write_buffer.run_prepared(&self.cache.name(id));
        }
    }

    fn prepare_reset(&mut self) {
        if std::mem::replace(&mut self.internal.is_reset_prepared, true) {
            return;
        }
        self.prepare_statements(0, sql::RESET.map(|(sql, _)| sql.as_bytes()));
    }

    fn prepare_statements<'a>(
        &mut self,
        first_id: u32,
        statements: impl IntoIterator<Item = &'a [u8]>,
    ) {
        for (id, sql) in (first_id..).zip(statements) {
            self.write_buffer
                .replace_statement(&self.cache.name(id), sql);
        }
    }

    /// Runs a command of rpool's own, as a prepared statement if there is one.
    pub(in crate::postgres::session) fn write_command(&mut self, command: &[u8]) {
        let is_prepared = self.internal.is_guarded_reset_prepared
            && !self.borrower.flags.contains(Flags::PREPARES);
        match (FIRST_COMMAND_ID..)
            .zip(sql::TRANSACTION_COMMANDS)
            .find(|&(_, sql)| is_prepared && sql == command)
        {
            Some((id, _)) => self.write_buffer.run_prepared(&self.cache.name(id)),
            None => self.write_buffer.run_unnamed(command),
        }
    }

    pub(super) fn finish_reset(&mut self, init_sql: Option<&Sql>, now: Timestamp) {
        if let Some(sql) = init_sql {
            self.write_step(Step::InitSql, sql.as_bytes());
        }
        if now >= self.internal.next_periodic_check {
            self.run_periodic_check(now);
        }
    }

    fn run_periodic_check(&mut self, now: Timestamp) {
        self.internal.next_periodic_check = now + PERIODIC_CHECK_INTERVAL;
        self.trim();
        if self.checks_server_role() {
            self.write_step(Step::ServerRole, sql::SERVER_ROLE.as_bytes());
        }
    }

    fn checks_server_role(&self) -> bool {
        self.login.checks_server_role && self.login.mode == Mode::Direct
    }

    /// Whether the next borrow must wait for a ping.
    pub fn needs_ping(&self, now: Timestamp) -> bool {
        let is_role_check_scheduled = self.internal.next_periodic_check == Timestamp::default();
        (is_role_check_scheduled && self.checks_server_role()) || !self.is_presumed_alive(now)
    }

    /// Checks that an idle session's server responds. Any pending exchange does that too.
    pub fn ping(&mut self, now: Timestamp) {
        self.last_alive = now;
        self.run_periodic_check(now);
        if !self.internal.is_running() {
            self.write_step(Step::Ping, b"");
        }
    }

    pub fn ping_in_transaction(&mut self) {
        self.write_buffer.sync();
        self.internal.steps.push_back(Step::Ping);
    }
}
