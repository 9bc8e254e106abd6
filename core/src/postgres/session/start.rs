//! Starting the next request, and whatever must run before it.

use super::borrower::{PlanSettings, RequestEffects, WRITE_CHECK};
use super::query::{CachedPipeline, Visibility};
use super::{HiddenRequest, Mode, Purpose, Session, TransactionStatus};
use crate::io::clock::Timestamp;
use crate::pool::Tags;
use crate::postgres::analysis::{Flags, ScanOptions, StatementKind};
use crate::postgres::encoding::Encoding;
use crate::postgres::lexer::Dialect;
use crate::postgres::protocol::Params;
use crate::postgres::request::{Query, Request};
use crate::postgres::sql::Sql;
use crate::postgres::statement_cache::{ExecMode, Key};

/// Why the queued request has not started.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Prerequisite {
    /// It needs a catalog that is known to be current.
    Catalog,
    /// It must run on a connection with at most these tags.
    Move(Tags),
    /// A guarded command failed, so it must run on another connection.
    Retry,
}

fn to_script(sql: Sql) -> Query {
    Query::new(sql, Params::new())
}

/// Whether a script has the same result as an unnamed statement.
fn fits_extended_protocol(query: &Query) -> bool {
    let summary = query.sql.summary();
    summary.statement_count == 1
        && !summary.has_parameters
        && !matches!(summary.kind, StatementKind::Copy | StatementKind::Fetch)
}

impl Session {
    /// Whether a request only waits for [`Self::start_next`].
    pub fn can_start(&self) -> bool {
        (self.queued.is_some() || !self.hidden_requests.is_empty())
            && self.in_flight.is_none()
            && (!self.internal.is_running() || self.can_follow_internal_commands())
    }

    fn can_follow_internal_commands(&self) -> bool {
        let guard = &self.internal.guard;
        !(guard.must_wait || guard.has_failed) && self.internal.are_all_guarded()
    }

    /// Whether nothing is queued, and all output has been written.
    pub fn is_request_sent(&self) -> bool {
        self.queued.is_none()
            && self.hidden_requests.is_empty()
            && (self.in_flight.is_none() || self.write_buffer.unsent().is_empty())
    }

    /// Starts the next request. Without `may_wait_for_catalog` it runs uncached instead of
    /// returning [`Prerequisite::Catalog`].
    pub fn start_next(
        &mut self,
        may_wait_for_catalog: bool,
        now: Timestamp,
    ) -> Result<(), Prerequisite> {
        while self.can_start() {
            if self.has_guard_failed() {
                return Err(Prerequisite::Retry);
            }
            self.queue_sync_if_needed();
            let (request, visibility) = match (self.hidden_requests.pop_front(), &mut self.queued) {
                (Some(HiddenRequest { request, purpose }), _) => {
                    (request, Visibility::Hidden(purpose))
                }
                (None, queued) => (
                    queued.take().expect("a request can start"),
                    Visibility::Visible,
                ),
            };
            let (query, is_script) = match request {
                Request::Begin(sql) if self.can_defer_begin(now) => {
                    self.borrower.raises_isolation |= sql.summary().raises_isolation;
                    self.deferred_begin = Some(sql.as_bytes().to_vec());
                    continue;
                }
                Request::Commit | Request::Rollback => {
                    self.deferred_savepoints.clear();
                    if self.deferred_begin.take().is_some() {
                        self.borrower.settings.roll_back();
                        continue;
                    }
                    let sql = if matches!(request, Request::Commit) {
                        Sql::commit()
                    } else {
                        Sql::rollback()
                    };
                    let query = to_script(sql.clone());
                    if self.can_defer_transaction_end(now) {
                        self.defer_transaction_end(&query, visibility);
                        continue;
                    }
                    (query, true)
                }
                Request::Script(sql) | Request::Begin(sql) => (to_script(sql), true),
                // In the extended protocol, the number of responses to a failed COPY is ambiguous.
                Request::Query(query) if query.sql.kind() == StatementKind::Copy => (query, true),
                Request::Query(query) => match self.prepare_pipeline(query) {
                    Some(query) => (query, false),
                    None => continue,
                },
            };
            self.start_query(query, is_script, visibility, may_wait_for_catalog, now)?;
        }
        Ok(())
    }

    fn start_query(
        &mut self,
        mut query: Query,
        is_script: bool,
        visibility: Visibility,
        may_wait_for_catalog: bool,
        now: Timestamp,
    ) -> Result<(), Prerequisite> {
        query.sql.adapt_to(|| self.get_scan_options());
        if self.defer_savepoint(&query, visibility, now) {
            return Ok(());
        }
        let request = self.analyze_request(&query);
        let is_visible = visibility == Visibility::Visible;
        if let Some(tags) = self
            .find_required_move(&query, &request)
            .filter(|_| is_visible)
        {
            self.requeue(query, is_script, visibility);
            return if self.start_write_check(now) {
                Ok(())
            } else {
                Err(Prerequisite::Move(tags))
            };
        }
        if is_visible
            && self.start_column_type_check(query.sql.summary(), request.effects.flags, now)
        {
            self.requeue(query, is_script, visibility);
            return Ok(());
        }
        let setting_key = self.build_setting_key(&query, &request);
        if setting_key
            .as_ref()
            .is_some_and(|key| self.defer_setting(&query, &request, key, visibility, now))
        {
            return Ok(());
        }
        if self.login.mode == Mode::Direct {
            self.write_check_if_due(now);
        }
        let key = (is_visible && !is_script && query.sql_to_parse.is_none())
            .then(|| self.find_cache_key(&query, &request))
            .flatten();
        let is_catalog_fresh = self.is_catalog_current(now);
        if may_wait_for_catalog && !is_catalog_fresh && self.needs_catalog(&query, key) {
            self.requeue(query, is_script, visibility);
            return Err(Prerequisite::Catalog);
        }
        if key.is_some() && !self.is_checking() && self.prepare_sentinel() {
            self.requeue(query, is_script, visibility);
            return Ok(());
        }
        let is_repeatable = self.internal.is_running() && self.is_repeatable(&query, &request);
        if self.wait_for_guarded_commands(&query, is_script, is_repeatable, now)
            || self.start_preparation(&query, is_script, &request, now)
        {
            self.requeue(query, is_script, visibility);
            return Ok(());
        }
        let mode = self.choose_mode(&query, is_script, key, is_catalog_fresh);
        let cached_pipeline = match is_catalog_fresh && self.can_cache_pipeline(&query, &request) {
            true => self.choose_pipeline_statements(&query),
            false => CachedPipeline::default(),
        };
        self.record_request_start(&query, &request, now);
        let in_flight = self.send_query(
            query,
            mode,
            cached_pipeline,
            request.effects.flags,
            visibility,
            now,
        );
        (in_flight.is_repeatable, in_flight.setting_key) = (is_repeatable, setting_key);
        Ok(())
    }

    /// Returns `None` for a simple Query, and counts a cache hit or miss.
    fn choose_mode(
        &mut self,
        query: &Query,
        is_script: bool,
        key: Option<Key>,
        is_catalog_fresh: bool,
    ) -> Option<ExecMode> {
        let mode = match key {
            _ if is_script => return self.choose_script_mode(),
            Some(key) if is_catalog_fresh => self.cache.choose_mode(key),
            key => {
                key.inspect(|&key| _ = self.cache.mark_seen(key));
                ExecMode::Unnamed
            }
        };
        match mode {
            ExecMode::Cached { .. } => self.counters.cache_hits += 1,
            _ => {
                self.counters.cache_misses +=
                    u64::from(query.pipeline.is_none() && query.sql.is_plain())
            }
        }
        Some(mode)
    }

    pub(super) fn requeue(&mut self, query: Query, is_script: bool, visibility: Visibility) {
        let request = if is_script {
            Request::Script(query.sql)
        } else {
            Request::Query(query)
        };
        match visibility {
            Visibility::Hidden(purpose) => self
                .hidden_requests
                .push_front(HiddenRequest { request, purpose }),
            _ => self.queued = Some(request),
        }
    }

    /// The cache needs a current catalog, and so does the decision whether a request pins.
    fn needs_catalog(&self, query: &Query, key: Option<Key>) -> bool {
        let can_pin = self.login.is_shared
            && self.status != TransactionStatus::Failed
            && query.sql.is_plain()
            && !query.sql.summary().is_replayable();
        !self.is_unsynced
            && self.can_read_catalog()
            && (can_pin
                || (self.catalog().is_some()
                    && self.is_cacheable_pipeline(query)
                    && self.status != TransactionStatus::Failed)
                || key.is_some_and(|key| self.cache.was_seen(key)))
    }

    /// Whether it has no effect on a connection that is then lost, so that it may run twice.
    fn is_repeatable(&self, query: &Query, request: &RequestEffects) -> bool {
        let (summary, flags) = (query.sql.summary(), request.effects.flags);
        let is_simple = summary.statement_count == 1
            && (query.sql.is_plain() || (summary.is_replayable() && !summary.commands.is_empty()))
            && self.catalog().is_some();
        match self.deferred_begin {
            Some(_) => is_simple && (Flags::READ_ONLY | Flags::WRITES).contains(flags),
            // Unless the server checks the catalog, a view may since have been given a function that writes.
            None => {
                is_simple
                    && Flags::READ_ONLY.contains(flags)
                    && (summary.required_names.is_empty() || self.is_catalog_guarded())
            }
        }
    }

    /// Returns false if no command is pending, or `query` can be sent behind them.
    fn wait_for_guarded_commands(
        &mut self,
        query: &Query,
        is_script: bool,
        is_repeatable: bool,
        now: Timestamp,
    ) -> bool {
        let must_wait = self.internal.is_running()
            && ((is_script && !fits_extended_protocol(query))
                || (self.is_checking() && !is_repeatable));
        if must_wait {
            self.internal.guard.must_wait = true;
            self.count_round_trip();
        }
        if must_wait || is_repeatable {
            self.set_guard_deadline(now);
        }
        must_wait
    }

    /// Returns `None` for a simple Query, which can neither test the guard nor follow other commands without a Sync.
    fn choose_script_mode(&self) -> Option<ExecMode> {
        let follows_commands = self.internal.is_running()
            || self.deferred_begin.is_some()
            || !self.deferred_savepoints.is_empty()
            || self.is_unsynced;
        follows_commands.then_some(ExecMode::Unnamed)
    }

    /// Sends one of rpool's own statements, without analyzing it.
    pub(super) fn send_hidden(&mut self, sql: Sql, purpose: Purpose, now: Timestamp) {
        let query = match self.is_unsynced {
            true => Query::from_executions(vec![to_script(sql)], false),
            false => to_script(sql),
        };
        let mode = self.choose_script_mode();
        self.send_query(
            query,
            mode,
            CachedPipeline::default(),
            Flags::empty(),
            Visibility::Hidden(purpose),
            now,
        )
        .is_repeatable = true;
    }

    /// Returns false if the open transaction is known not to have written.
    fn start_write_check(&mut self, now: Timestamp) -> bool {
        let is_needed = self.status == TransactionStatus::Open
            && std::mem::take(&mut self.borrower.needs_write_check);
        if is_needed {
            self.send_hidden(Sql::trusted(WRITE_CHECK), Purpose::CheckWrites, now);
        }
        is_needed
    }

    /// Starts a command that needs its own round trip before `query`. Returns false if none does.
    fn start_preparation(
        &mut self,
        query: &Query,
        is_script: bool,
        request: &RequestEffects,
        now: Timestamp,
    ) -> bool {
        let inherits_other_plans =
            match (self.residue.plan_settings, self.get_plan_settings(request)) {
                (PlanSettings::NoPlans, _) | (_, PlanSettings::NoPlans) => false,
                (inherited, own) => inherited.merge(own) == PlanSettings::Mixed,
            };
        let needs_simple_query = is_script && !fits_extended_protocol(query);
        if inherits_other_plans && self.status != TransactionStatus::Failed {
            self.send_hidden(Sql::trusted(b"DISCARD PLANS"), Purpose::DiscardPlans, now);
        } else if needs_simple_query && !self.deferred_savepoints.is_empty() {
            self.send_hidden(Sql::trusted(b""), Purpose::Begin, now);
        } else if let Some(begin) = self.deferred_begin.take_if(|_| needs_simple_query) {
            self.send_hidden(Sql::trusted(&begin), Purpose::Begin, now);
        } else {
            return false;
        }
        true
    }

    fn is_cache_exact(&self, request: &RequestEffects) -> bool {
        let uncached =
            Flags::FOLDS_STATE | Flags::UNCACHEABLE | Flags::PREPARES | Flags::CHANGES_CATALOG;
        self.status != TransactionStatus::Failed
            && !request.effects.flags.intersects(uncached)
            // The statement could outlive a definition that a rollback removes.
            && !self.borrower.transaction_flags.contains(Flags::CHANGES_CATALOG)
            && !self.has_unknown_parse_settings(request)
    }

    fn can_cache_pipeline(&self, query: &Query, request: &RequestEffects) -> bool {
        self.is_cacheable_pipeline(query)
            && self.is_cache_exact(request)
            && !request
                .effects
                .flags
                .intersects(Flags::DDL | Flags::SESSION_STATE)
    }

    fn find_cache_key(&self, query: &Query, request: &RequestEffects) -> Option<Key> {
        self.is_cache_exact(request)
            .then(|| self.cache.compute_key(query, self.get_settings_key()))?
    }

    /// Inside a transaction, the catalog can differ from what other connections see.
    fn can_read_catalog(&self) -> bool {
        self.status == TransactionStatus::Idle
            || !(self.may_use_snapshot()
                || self
                    .borrower
                    .transaction_flags
                    .contains(Flags::CHANGES_RELATIONS))
    }

    pub(super) fn get_scan_options(&self) -> ScanOptions {
        let client_encoding = self.parameter("client_encoding").unwrap_or("UTF8");
        ScanOptions {
            dialect: Dialect {
                encoding: Encoding::from_name(client_encoding),
                standard_strings: self.parameter("standard_conforming_strings") != Some("off"),
            },
            has_exact_names: client_encoding == "UTF8"
                && self.parameter("server_encoding") == Some("UTF8"),
        }
    }
}
