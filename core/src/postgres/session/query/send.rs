//! Writing a request's messages.

use super::{Attempt, CachedPipeline, InFlightQuery, RetryScope, Visibility};
use crate::io::clock::Timestamp;
use crate::postgres::analysis::Flags;
use crate::postgres::protocol::{Params, ResultFormats, UNNAMED, WriteBuffer};
use crate::postgres::request::Query;
use crate::postgres::session::borrower::WRITE_CHECK;
use crate::postgres::session::{Session, TransactionStatus};
use crate::postgres::statement_cache::sentinel::SENTINEL_ID;
use crate::postgres::statement_cache::{ExecMode, Validation, build_validator};
use crate::postgres::types::oid;

/// The validator and RELEASE run in the unnamed portal, so a statement bound before them needs a name.
const NAMED_PORTAL: &[u8] = b"rpool";
const WRITE_CHECK_PORTAL: &[u8] = b"rpool check";
const WRITE_CHECK_ID: u32 = 13;
/// How much of a batch is encoded ahead of the socket.
const BATCH_CHUNK_BYTES: usize = 64 * 1024;

fn get_result_formats(query: &Query, cached: ResultFormats) -> ResultFormats {
    match query.binary_results {
        true => ResultFormats::ALL_BINARY,
        false => cached,
    }
}

impl InFlightQuery {
    pub(super) fn get_parameter_types(&self, params: &Params) -> Vec<u32> {
        if params.is_undeclared {
            return Vec::new();
        }
        let mut types: Vec<u32> = params
            .declared
            .iter()
            .map(|declared| declared.oid)
            .collect();
        for &index in &self.text_parameters {
            if let Some(untyped @ 0) = types.get_mut(index) {
                *untyped = oid::TEXT;
            }
        }
        types
    }

    /// Writes more of a batch or a pipeline, and its end once it is all written.
    fn write_batch(&mut self, write_buffer: &mut WriteBuffer) {
        while let Some((query, params)) =
            self.query.get_execution(self.attempt.next_execution_index)
        {
            if write_buffer.unsent().len() >= BATCH_CHUNK_BYTES {
                return;
            }
            if let Some(name) = self
                .cached_pipeline
                .get_name(self.attempt.next_execution_index)
            {
                write_buffer.bind(
                    UNNAMED,
                    name,
                    params,
                    get_result_formats(query, ResultFormats::default()),
                );
                write_buffer.describe_portal(UNNAMED);
                write_buffer.execute(UNNAMED);
                (self.attempt.next_execution_index, self.attempt.parsed_types) =
                    (self.attempt.next_execution_index + 1, None);
                continue;
            }
            let previous = self
                .query
                .get_execution(self.attempt.next_execution_index.wrapping_sub(1));
            if previous.is_none_or(|(previous, _)| {
                !std::ptr::eq(previous, query) && previous.sql.as_bytes() != query.sql.as_bytes()
            }) {
                self.attempt.parsed_types = None;
            }
            let types = self.get_parameter_types(params);
            let is_compatible = |parsed: &Vec<u32>| {
                let mut pairs = parsed.iter().zip(&types).zip(params.iter());
                parsed.len() == types.len()
                    && pairs.all(|((old, new), (declared, value))| {
                        old == new || (declared.oid == 0 && value.is_none())
                    })
            };
            if !self
                .attempt
                .parsed_types
                .as_ref()
                .is_some_and(is_compatible)
            {
                write_buffer.parse(UNNAMED, query.sql.as_bytes(), &types);
                self.attempt.parsed_types = Some(types);
            }
            let formats = get_result_formats(query, ResultFormats::default());
            write_buffer.bind(UNNAMED, UNNAMED, params, formats);
            write_buffer.describe_portal(UNNAMED);
            write_buffer.execute(UNNAMED);
            self.attempt.next_execution_index += 1;
        }
        if self.query.ends_with_flush() {
            write_buffer.flush();
            self.attempt.is_flushed = true;
        } else {
            self.sync(write_buffer);
        }
    }
}

impl Session {
    /// A `mode` of `None` sends a simple Query, which carries no deferred BEGIN.
    pub(in crate::postgres::session) fn send_query(
        &mut self,
        query: Query,
        mode: Option<ExecMode>,
        cached_pipeline: CachedPipeline,
        flags: Flags,
        visibility: Visibility,
        now: Timestamp,
    ) -> &mut InFlightQuery {
        (self.borrower.has_sent_request, self.borrower.has_sent_sql) = (true, true);
        let mut in_flight = InFlightQuery {
            query,
            mode,
            flags,
            visibility,
            cached_pipeline,
            attempt: Attempt::default(),
            completed_count: 0,
            text_parameters: Vec::new(),
            unvalidatable: None,
            pending_error: None,
            is_abandoned: false,
            is_repeatable: false,
            setting_key: None,
            started: now,
            last_empty_read: now,
            bytes_received: 0,
            bytes_at_yield: 0,
        };
        match mode {
            Some(mode) => self.write_attempt(&mut in_flight, mode, &[]),
            None => {
                self.write_buffer.query(in_flight.query.sql.as_bytes());
                in_flight.attempt.is_synced = true;
                self.count_round_trip();
            }
        }
        self.in_flight.insert(in_flight)
    }

    /// Writes `recovery`, which undoes an earlier attempt, and then the request.
    pub(super) fn write_attempt(
        &mut self,
        in_flight: &mut InFlightQuery,
        mode: ExecMode,
        recovery: &[&[u8]],
    ) {
        let validator = matches!(mode, ExecMode::Prepare { .. })
            .then(|| build_validator(&in_flight.query))
            .flatten();
        let (validated_id, may_need_retry) = match mode {
            ExecMode::Unnamed => (
                None,
                in_flight.may_retype() || !in_flight.cached_pipeline.is_empty(),
            ),
            ExecMode::Prepare { id, .. } => (
                validator.is_some().then_some(id),
                validator.is_some() || in_flight.may_retype(),
            ),
            ExecMode::Cached { id, validation, .. } => (
                (validation == Validation::Validator).then_some(id),
                validation != Validation::Done,
            ),
        };
        let mut uses_sentinel = false;
        if let (ExecMode::Cached { .. }, Some(_)) = (mode, validated_id) {
            let settings = self.get_settings_key();
            // A temporary table changes the search path, so the sentinel would only fail.
            uses_sentinel = self.cache.sentinel.is_valid_for(settings)
                && !(self.residue.has_temp_schema
                    || self.borrower.flags.contains(Flags::USES_TEMP_SCHEMA));
            if !uses_sentinel {
                self.cache.sentinel.count_validation(settings);
            }
        }
        let scope = match self.deferred_begin.take() {
            Some(begin) => RetryScope::Begin(begin),
            None if self.status == TransactionStatus::Open && may_need_retry => {
                RetryScope::Savepoint
            }
            None => RetryScope::None,
        };
        let (begin, savepoint): (Option<&[u8]>, Option<&[u8]>) = match &scope {
            RetryScope::None => (None, None),
            RetryScope::Begin(begin) => (Some(begin), None),
            RetryScope::Savepoint => (None, Some(b"SAVEPOINT rpool")),
        };
        self.count_round_trip();
        self.cache.write_closes(&mut self.write_buffer);
        self.guard_request();
        let checks_writes = (begin.is_some() || self.status == TransactionStatus::Open)
            && in_flight.visibility == Visibility::Visible
            && self.should_check_writes(&in_flight.query, in_flight.started);
        let savepoints = std::mem::take(&mut self.deferred_savepoints);
        let mut attempt = Attempt::default();
        let deferred = begin
            .into_iter()
            .chain(savepoints.iter().map(Vec::as_slice));
        for command in recovery.iter().copied().chain(deferred).chain(savepoint) {
            self.write_command(command);
            attempt.commands_before += 1;
        }
        let buffer = &mut self.write_buffer;
        attempt.savepoints = savepoints;

        if let Some(sql) = &in_flight.query.sql_to_parse {
            buffer.parse(UNNAMED, sql.as_bytes(), &[]);
            in_flight.attempt = Attempt {
                scope,
                awaits_bind: true,
                ..attempt
            };
            return in_flight.sync(buffer);
        }
        if in_flight.query.pipeline.is_some() {
            if !in_flight.cached_pipeline.is_empty() {
                (attempt.awaits_bind, attempt.commands_after) =
                    (true, self.write_pipeline_validation(in_flight) + 1);
                // Either command marks the end of the validation.
                self.write_command(if matches!(scope, RetryScope::Savepoint) {
                    b"RELEASE rpool"
                } else {
                    b""
                });
            }
            in_flight.attempt = Attempt { scope, ..attempt };
            return in_flight.write_batch(&mut self.write_buffer);
        }
        let Query { sql, params, .. } = &in_flight.query;
        let has_savepoint = matches!(scope, RetryScope::Savepoint);
        let portal = if has_savepoint || (validated_id.is_some() && !uses_sentinel) {
            NAMED_PORTAL
        } else {
            UNNAMED
        };
        let formats = get_result_formats(
            &in_flight.query,
            match mode {
                ExecMode::Cached { formats, .. } => formats,
                _ => ResultFormats::default(),
            },
        );
        match mode {
            ExecMode::Cached { id, .. } => {
                buffer.bind(portal, &self.cache.name(id), params, formats)
            }
            ExecMode::Prepare { id, .. } => {
                // The validator is parsed first, so that it fails for any change after that.
                if let Some(validator) = &validator {
                    buffer.parse(&self.cache.name(id + 1), validator, &[]);
                }
                let name = self.cache.name(id);
                buffer.parse(
                    &name,
                    sql.as_bytes(),
                    &in_flight.get_parameter_types(params),
                );
                buffer.describe_statement(&name);
                buffer.bind(portal, &name, params, formats);
            }
            ExecMode::Unnamed => {
                let types = in_flight.get_parameter_types(params);
                buffer.parse(UNNAMED, sql.as_bytes(), &types);
                buffer.bind(portal, UNNAMED, params, formats);
                attempt.parsed_types = (!has_savepoint).then_some(types);
            }
        }
        // Bind has locked the relations, so they cannot change between the validator and Execute.
        if let Some(id) = validated_id {
            attempt.commands_after += 1;
            if !uses_sentinel {
                buffer.run_prepared(&self.cache.name(id + 1));
            } else {
                buffer.describe_statement(&self.cache.name(SENTINEL_ID));
                // Describing the validator checks its columns.
                if params.has_untyped() {
                    buffer.describe_statement(&self.cache.name(id + 1));
                    attempt.commands_after += 1;
                }
            }
        }
        if has_savepoint {
            self.write_command(b"RELEASE rpool");
            attempt.commands_after += 1;
        }
        let buffer = &mut self.write_buffer;
        if let (ExecMode::Cached { id, .. }, false) = (mode, in_flight.query.needs_column_tables) {
            let key = (id, in_flight.query.binary_results);
            (attempt.known_columns, attempt.description_key) =
                (self.cache.descriptions.get(&key).cloned(), Some(key));
        }
        if attempt.known_columns.is_none() {
            buffer.describe_portal(portal);
        }
        buffer.execute(portal);
        if checks_writes {
            let name = self.cache.name(WRITE_CHECK_ID);
            if !self.cache.has_write_check {
                buffer.replace_statement(&name, WRITE_CHECK);
            }
            buffer.bind(
                WRITE_CHECK_PORTAL,
                &name,
                &Params::new(),
                ResultFormats::default(),
            );
            buffer.execute(WRITE_CHECK_PORTAL);
            buffer.close_portal(WRITE_CHECK_PORTAL);
            // The exhausted portal returns nothing, and `pg_stat_activity` shows its statement again.
            buffer.execute(portal);
            attempt.trailing_commands = 2;
            self.borrower.write_check_count = self.borrower.write_check_count.saturating_add(1);
        }
        if portal == NAMED_PORTAL {
            buffer.close_portal(portal);
        }
        in_flight.attempt = Attempt {
            scope,
            awaits_bind: true,
            has_validator: validated_id.is_some(),
            next_execution_index: 1,
            ..attempt
        };
        in_flight.write_batch(buffer);
    }

    pub(in crate::postgres::session) fn continue_batch(&mut self) {
        if let Some(in_flight) = self
            .in_flight
            .as_mut()
            .filter(|query| !query.attempt.is_synced && !query.attempt.is_flushed)
        {
            in_flight.write_batch(&mut self.write_buffer);
        }
    }
}
