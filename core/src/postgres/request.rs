//! The requests that a borrower submits to a session.

use super::analysis::StatementKind;
use super::error::{Error, Result};
use super::protocol::Params;
use super::sql::Sql;

pub enum Request {
    /// Any number of statements, without parameters. Never cached.
    Script(Sql),
    Query(Query),
    /// A BEGIN with its options, which may be deferred and sent with the next statement.
    Begin(Sql),
    Commit,
    Rollback,
}

/// One statement with its parameters.
pub struct Query {
    pub sql: Sql,
    pub params: Params,
    /// Further executions of the statement, pipelined under the same Sync.
    pub more_params: Vec<Params>,
    /// Retry an untyped parameter as text if the server cannot infer its type.
    pub untyped_as_text: bool,
    /// The result types that a cached execution may request in binary format.
    pub binary_types: &'static [u32],
    /// Request every result column in binary format, whatever `binary_types` holds.
    pub binary_results: bool,
    /// False if the caller never reads a column's table, so that a remembered description will do.
    pub needs_column_tables: bool,
    /// Parsed in place of running `sql`. See [`Self::parse_only`].
    pub sql_to_parse: Option<Sql>,
    /// See [`Self::pipeline`].
    pub pipeline: Option<Pipeline>,
}

pub struct Pipeline {
    /// None has `more_params`.
    pub(crate) queries: Vec<Query>,
    pub(crate) ends_with_sync: bool,
}

impl Query {
    pub fn new(sql: Sql, params: Params) -> Self {
        Self {
            sql,
            params,
            more_params: Vec::new(),
            untyped_as_text: false,
            binary_types: &[],
            binary_results: false,
            needs_column_tables: true,
            sql_to_parse: None,
            pipeline: None,
        }
    }

    /// Has the server parse `sql` and report its errors, without running or keeping it. The session
    /// analyzes a statement without effects instead.
    pub fn parse_only(sql: Sql) -> Self {
        Self {
            sql_to_parse: Some(sql),
            ..Self::new(Sql::trusted(b"SELECT"), Params::new())
        }
    }

    /// Several statements in one round trip. Each execution ends with one `Complete` event, in order,
    /// so an error belongs to the execution after the last completed one. The rest are skipped.
    ///
    /// Outside a transaction block the statements form one implicit transaction. Without
    /// `ends_with_sync` it stays open after the results have arrived, and the next pipeline
    /// continues it. It is committed by a pipeline that ends with a Sync, which may be empty, or
    /// before any other request. An error or a release rolls it back.
    pub fn pipeline(queries: Vec<Self>, ends_with_sync: bool) -> Result<Self> {
        let mut executions = Vec::with_capacity(queries.len());
        for mut query in queries {
            if query.sql.kind() == StatementKind::Copy {
                return Err(Error::Usage("COPY cannot be used in a pipeline".into()));
            }
            let more_params = std::mem::take(&mut query.more_params);
            let (sql, binary_results) = (query.sql.clone(), query.binary_results);
            executions.push(query);
            executions.extend(more_params.into_iter().map(|params| Self {
                binary_results,
                ..Self::new(sql.clone(), params)
            }));
        }
        Ok(Self::from_executions(executions, ends_with_sync))
    }

    pub(crate) fn from_executions(queries: Vec<Self>, ends_with_sync: bool) -> Self {
        Self {
            pipeline: Some(Pipeline {
                queries,
                ends_with_sync,
            }),
            ..Self::new(Sql::trusted(b""), Params::new())
        }
    }

    /// Whether it leaves an implicit transaction open.
    pub(crate) fn ends_with_flush(&self) -> bool {
        self.pipeline
            .as_ref()
            .is_some_and(|pipeline| !pipeline.ends_with_sync)
    }

    /// The statement and the parameters of the `index`th execution of a batch or a pipeline.
    pub(crate) fn get_execution(&self, index: usize) -> Option<(&Self, &Params)> {
        match (&self.pipeline, index) {
            (Some(pipeline), _) => pipeline
                .queries
                .get(index)
                .map(|query| (query, &query.params)),
            (None, 0) => Some((self, &self.params)),
            (None, _) => self.more_params.get(index - 1).map(|params| (self, params)),
        }
    }

    /// The parameters of each execution of the statement at `statement_index`.
    pub(crate) fn iter_params(&self, statement_index: usize) -> impl Iterator<Item = &Params> {
        let query = match &self.pipeline {
            Some(pipeline) => &pipeline.queries[statement_index],
            None => self,
        };
        std::iter::once(&query.params).chain(&query.more_params)
    }
}
