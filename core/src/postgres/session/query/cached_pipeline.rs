//! Using cached statements in a pipeline.
//!
//! A statement in the middle of a pipeline cannot be retried. So each distinct one is bound, which
//! locks its relations, and validated before any runs. After a failure there, all run unprepared.

use super::{Attempt, InFlightQuery};
use crate::postgres::analysis::Command;
use crate::postgres::protocol::{ResultFormats, UNNAMED};
use crate::postgres::request::Query;
use crate::postgres::session::Session;
use crate::postgres::statement_cache::{ExecMode, Key, Name, Validation, build_validator};

const MAX_CACHED_STATEMENTS: usize = 100;

#[derive(Default)]
pub(in crate::postgres::session) struct CachedPipeline {
    /// The prepared statement of each execution.
    names: Vec<Option<Name>>,
    /// The distinct statements, each with the index of its first execution.
    statements: Vec<(Key, ExecMode, usize)>,
}

impl CachedPipeline {
    pub(super) fn get_name(&self, index: usize) -> Option<&Name> {
        self.names.get(index)?.as_ref()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.names.iter().all(Option::is_none)
    }
}

impl Session {
    /// Whether the locks and settings at its start hold for all its queries.
    pub(in crate::postgres::session) fn is_cacheable_pipeline(&self, query: &Query) -> bool {
        let statements = query
            .pipeline
            .as_ref()
            .and_then(|pipeline| pipeline.queries.split_last());
        let mut commands = query.sql.summary().commands.iter();
        !self.is_unsynced
            && statements
                .is_some_and(|(_, earlier)| earlier.iter().all(|query| query.sql.is_plain()))
            && !commands.any(|indexed| matches!(indexed.command, Command::Set(_)))
    }

    pub(in crate::postgres::session) fn choose_pipeline_statements(
        &mut self,
        query: &Query,
    ) -> CachedPipeline {
        // The entries are separate from those of single statements, which have result formats.
        let ([first, second], mut cached) = (self.get_settings_key(), CachedPipeline::default());
        for (index, query) in query
            .pipeline
            .iter()
            .flat_map(|pipeline| &pipeline.queries)
            .enumerate()
        {
            let mode = self
                .cache
                .compute_key(query, [!first, second])
                .and_then(|key| {
                    let known = cached.statements.iter().find(|(other, ..)| *other == key);
                    known.map(|&(_, mode, _)| mode).or_else(|| {
                        let mode = (cached.statements.len() < MAX_CACHED_STATEMENTS)
                            .then(|| self.cache.choose_mode(key))?;
                        cached.statements.push((key, mode, index));
                        Some(mode)
                    })
                });
            match mode {
                Some(ExecMode::Cached { .. }) => self.counters.cache_hits += 1,
                _ => self.counters.cache_misses += u64::from(query.sql.is_plain()),
            }
            cached.names.push(match mode {
                Some(ExecMode::Cached { id, .. } | ExecMode::Prepare { id, .. }) => {
                    Some(self.cache.name(id))
                }
                _ => None,
            });
        }
        cached
    }

    /// Returns the number of commands after the first Bind.
    pub(super) fn write_pipeline_validation(&mut self, in_flight: &InFlightQuery) -> u8 {
        let (buffer, mut command_count) = (&mut self.write_buffer, 0);
        for &(_, mode, index) in &in_flight.cached_pipeline.statements {
            let (query, params) = in_flight
                .query
                .get_execution(index)
                .expect("the index is of this pipeline");
            let (id, has_validator) = match mode {
                ExecMode::Unnamed => continue,
                ExecMode::Cached { id, validation, .. } => {
                    (id, validation == Validation::Validator)
                }
                ExecMode::Prepare { id, .. } => {
                    let validator = build_validator(query);
                    validator.iter().for_each(|validator| {
                        buffer.parse(&self.cache.name(id + 1), validator, &[])
                    });
                    buffer.parse(
                        &self.cache.name(id),
                        query.sql.as_bytes(),
                        &in_flight.get_parameter_types(params),
                    );
                    (id, validator.is_some())
                }
            };
            buffer.bind(
                UNNAMED,
                &self.cache.name(id),
                params,
                ResultFormats::default(),
            );
            if has_validator {
                buffer.run_prepared(&self.cache.name(id + 1));
                command_count += 1;
            }
        }
        command_count
    }

    /// Returns true if the validation failed.
    pub(super) fn update_pipeline_cache(
        &mut self,
        in_flight: &mut InFlightQuery,
        attempt: &Attempt,
    ) -> bool {
        let cached = std::mem::take(&mut in_flight.cached_pipeline);
        let has_failed =
            attempt.error.is_some() && (attempt.awaits_bind || attempt.commands_after > 0);
        for &(key, mode, index) in &cached.statements {
            match (mode, in_flight.query.get_execution(index)) {
                (ExecMode::Prepare { id, .. }, _) if has_failed || attempt.has_parse_notice => {
                    self.cache.queue_close(id);
                    self.cache.exclude_statement(key, id);
                }
                (ExecMode::Prepare { id, .. }, Some((query, _))) => {
                    let (length, has_validator) =
                        (query.sql.as_bytes().len(), build_validator(query).is_some());
                    self.cache.insert_statement(
                        key,
                        id,
                        length,
                        ResultFormats::default(),
                        has_validator,
                    );
                }
                (ExecMode::Cached { .. }, _) if has_failed => self.cache.evict(key),
                _ => {}
            }
        }
        has_failed && !cached.is_empty()
    }
}
