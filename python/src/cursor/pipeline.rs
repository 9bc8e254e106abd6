//! The statements of a `connection.pipeline()` block, queued here and sent in one round trip.

use std::sync::atomic::{AtomicU64, Ordering};
use std::task::Waker;

use pyo3::intern;
use pyo3::prelude::*;
use rpool_core::{
    Error, Event, Interest, Params, Query, Request, Sql, Step, Submission, TransactionStatus,
    TypeLoader,
};

use super::BaseCursor;
use super::execution::{READS_BETWEEN_YIELDS, collect_event, load_unknown_types};
use crate::connection::BaseConnection;
use crate::connection::lock::{ConnectionLock, LockedConnection, StepResult};
use crate::errors::{self, PipelineAborted};
use crate::mutex::StateMutex;
use crate::results::ResultCollector;
use crate::statement::Statement;
use crate::wait::{Dispatcher, Job, JobStep};

/// Bounds the queue's memory: at this many executions it is sent, without a Sync.
const MAX_QUEUED_EXECUTIONS: usize = 1000;

static NEXT_STATEMENT_ID: AtomicU64 = AtomicU64::new(0);

/// One call of `execute` or `executemany`. Its cursor waits for it until it is dropped.
struct QueuedStatement {
    id: u64,
    cursor: Py<BaseCursor>,
    sql: Option<Sql>,
    collector: Option<ResultCollector>,
    /// The executions that have not completed.
    remaining_count: usize,
}

impl QueuedStatement {
    /// Returns false if the cursor has executed another statement since.
    fn detach_cursor(&self) -> bool {
        let state = &self.cursor.get().state;
        state.with(|state| {
            state
                .results
                .queued_id
                .take_if(|id| *id == self.id)
                .is_some()
        })
    }
}

impl Drop for QueuedStatement {
    fn drop(&mut self) {
        self.detach_cursor();
    }
}

#[derive(Default)]
struct Queue {
    statements: Vec<QueuedStatement>,
    executions: Vec<Query>,
}

#[derive(Default)]
struct State {
    queue: Queue,
    /// A statement has failed, so that later ones are skipped until the next sync.
    is_aborted: bool,
}

#[pyclass(frozen, subclass, module = "rpool._rpool")]
pub struct BasePipeline {
    connection: Py<BaseConnection>,
    state: StateMutex<State>,
}

impl BasePipeline {
    /// Returns true if the queue is full.
    fn enqueue(
        &self,
        cursor: Py<BaseCursor>,
        executions: Vec<Query>,
        collector: ResultCollector,
    ) -> bool {
        let id = NEXT_STATEMENT_ID.fetch_add(1, Ordering::Relaxed);
        cursor
            .get()
            .state
            .with(|state| state.results.queued_id = Some(id));
        let statement = QueuedStatement {
            id,
            cursor,
            sql: executions.first().map(|query| query.sql.clone()),
            collector: Some(collector),
            remaining_count: executions.len(),
        };
        self.state.with(|State { queue, .. }| {
            self.connection.get().set_needs_sync(true);
            queue.statements.push(statement);
            queue.executions.extend(executions);
            queue.executions.len() >= MAX_QUEUED_EXECUTIONS
        })
    }

    /// Sends the queue, and then returns `result`.
    fn flush(slf: &Bound<'_, Self>, end: FlushEnd, result: Py<PyAny>) -> PyResult<Py<PyAny>> {
        let connection = &slf.get().connection;
        let job = Flush {
            lock: ConnectionLock::new(connection.clone_ref(slf.py())),
            pipeline: slf.clone().unbind(),
            end,
            exchange: None,
            result,
        };
        connection.get().io_mode().run(slf.py(), Ok(job))
    }
}

#[pymethods]
impl BasePipeline {
    #[new]
    fn new(connection: Py<BaseConnection>) -> Self {
        Self {
            connection,
            state: StateMutex::default(),
        }
    }

    /// Sends the queued statements and ends their implicit transaction. It raises the first error.
    fn sync(slf: &Bound<'_, Self>) -> PyResult<Py<PyAny>> {
        Self::flush(slf, FlushEnd::Sync, slf.py().None())
    }

    fn _flush(slf: &Bound<'_, Self>) -> PyResult<Py<PyAny>> {
        Self::flush(slf, FlushEnd::Flush, slf.py().None())
    }

    fn _sync_and_commit(slf: &Bound<'_, Self>) -> PyResult<Py<PyAny>> {
        Self::flush(slf, FlushEnd::Commit, slf.py().None())
    }

    fn _discard(&self) {
        self.state.set(|state| state, State::default());
        self.connection.get().set_needs_sync(false);
    }

    #[getter]
    fn _is_aborted(&self) -> bool {
        self.state.with(|state| state.is_aborted)
    }

    #[getter]
    fn _connection(&self, py: Python<'_>) -> Py<BaseConnection> {
        self.connection.clone_ref(py)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum FlushEnd {
    /// The implicit transaction stays open.
    Flush,
    Sync,
    /// A Sync, after a COMMIT if the statements run in a transaction block.
    Commit,
}

struct Flush {
    lock: ConnectionLock,
    pipeline: Py<BasePipeline>,
    end: FlushEnd,
    exchange: Option<Exchange>,
    result: Py<PyAny>,
}

/// The statements of one request.
struct Exchange {
    submission: Submission,
    statements: Vec<QueuedStatement>,
    completed_count: usize,
    is_received: bool,
    stored_count: usize,
    type_loader: Option<TypeLoader>,
    error: Option<Error>,
}

impl Flush {
    /// The queue is taken under the connection's lock, so that concurrent flushes keep its order.
    fn start_exchange(&self, py: Python<'_>) -> PyResult<Exchange> {
        let connection = self.lock.connection.get();
        let (queue, is_aborted) = self.pipeline.get().state.with(|state| {
            let is_aborted = state.is_aborted;
            if self.end != FlushEnd::Flush {
                state.is_aborted = false;
                connection.set_needs_sync(false);
            }
            (std::mem::take(&mut state.queue), is_aborted)
        });
        let Queue {
            statements,
            mut executions,
        } = queue;
        if is_aborted && !statements.is_empty() {
            return Err(PipelineAborted::new_err(
                "pipeline aborted: an earlier statement failed, so the rest are skipped until sync()",
            ));
        }
        let begin = connection
            .implicit_begin()
            .filter(|_| !executions.is_empty());
        let is_open = connection.with_core(|core| core.status() == TransactionStatus::Open)?;
        let convert = |error| errors::convert_error(py, error);
        if self.end == FlushEnd::Commit && !executions.is_empty() && (is_open || begin.is_some()) {
            executions.push(Query::new(
                Sql::new(b"COMMIT").map_err(convert)?,
                Params::new(),
            ));
        }
        let query = Query::pipeline(executions, self.end != FlushEnd::Flush).map_err(convert)?;
        Ok(Exchange {
            submission: Submission::new(begin, Request::Query(query)),
            statements,
            completed_count: 0,
            is_received: false,
            stored_count: 0,
            type_loader: None,
            error: None,
        })
    }

    fn mark_aborted(&self) {
        if self.end == FlushEnd::Flush {
            self.pipeline
                .get()
                .state
                .with(|state| state.is_aborted = true);
        }
    }
}

impl Job for Flush {
    fn get_dispatcher(&self) -> Option<&dyn Dispatcher> {
        self.lock.get_dispatcher()
    }

    fn step(&mut self, py: Python<'_>, waker: &Waker) -> JobStep {
        if self.exchange.is_none() {
            ready!(self.lock.acquire_outside_transfer(py, waker)?);
            self.exchange = Some(self.start_exchange(py)?);
        }
        let exchange = self.exchange.as_mut().expect("it was just started");
        let connection = self.pipeline.get().connection.get();
        ready!(self.lock.step(py, waker, |locked| {
            if !exchange.submission.is_sent() {
                ready!(locked.submit(&mut exchange.submission)?);
            }
            if !exchange.is_received {
                ready!(exchange.receive_results(py, locked)?);
                exchange.is_received = true;
                connection.finish_wait(locked.core);
            }
            exchange.store_results(py, locked, connection)
        })?);
        let Some(error) = exchange.error.take() else {
            self.exchange = None;
            return Ok(Step::Done(self.result.clone_ref(py)));
        };
        let failed = exchange.statements.get(exchange.completed_count);
        let sql = failed.and_then(|statement| statement.sql.as_ref());
        Err(connection.settings().convert_error(py, error, sql))
    }
}

impl Drop for Flush {
    fn drop(&mut self) {
        // The exchange failed or was cancelled.
        if self.exchange.is_some() {
            self.mark_aborted();
        }
    }
}

impl Exchange {
    fn receive_results(
        &mut self,
        py: Python<'_>,
        locked: &mut LockedConnection<'_>,
    ) -> StepResult<()> {
        let mut read_count = 0;
        while read_count < READS_BETWEEN_YIELDS {
            let Some(statement) = self.statements.get_mut(self.completed_count) else {
                return self.record_error(locked.drain_request());
            };
            let collector = statement.collector.as_mut().expect("it is not stored yet");
            match locked.next_event() {
                Ok(Some(Event::Wait(interest))) => return Ok(Step::Wait(interest)),
                Ok(Some(Event::Done)) => return Ok(Step::Done(())),
                Ok(Some(Event::Columns(columns))) => {
                    collector.start_table(py, columns, locked.core)?
                }
                Ok(Some(event)) => {
                    statement.remaining_count -= usize::from(matches!(event, Event::Complete(_)));
                    self.completed_count += usize::from(statement.remaining_count == 0);
                    read_count += collect_event(py, collector, event)?;
                }
                Ok(None) => {}
                Err(error) => return self.record_error(Err(error)),
            }
        }
        Ok(Step::Wait(Interest::YIELD_NOW))
    }

    /// A server error is raised later, as the statements before it have results.
    fn record_error(&mut self, result: Result<Step<()>, Error>) -> StepResult<()> {
        match result {
            Err(error @ Error::Server(_)) => {
                self.error = Some(error);
                Ok(Step::Done(()))
            }
            result => Ok(result?),
        }
    }

    fn store_results(
        &mut self,
        py: Python<'_>,
        locked: &mut LockedConnection<'_>,
        connection: &BaseConnection,
    ) -> StepResult<()> {
        while let Some(statement) =
            self.statements[..self.completed_count].get_mut(self.stored_count)
        {
            if let Some(collector) = &mut statement.collector
                && locked.core.status() != TransactionStatus::Failed
            {
                ready!(load_unknown_types(
                    locked,
                    collector,
                    &mut self.type_loader
                )?);
            }
            if let Some(mut collector) = statement.collector.take() {
                let settings = connection.settings();
                collector.context.settings = settings.clone();
                let results = collector.finish(py)?;
                if statement.detach_cursor() {
                    statement.cursor.get().set_results(results, settings);
                }
            }
            self.stored_count += 1;
        }
        Ok(Step::Done(()))
    }
}

/// The cursor's side of a pipeline.
impl BaseCursor {
    #[inline]
    pub(super) fn get_pipeline<'py>(&self, py: Python<'py>) -> Option<Bound<'py, BasePipeline>> {
        let pipeline = self
            .state
            .with(|state| state.connection.as_ref()?.get().get_pipeline(py))?;
        pipeline.into_bound(py).cast_into().ok()
    }

    /// Queues `query` for each of `parameter_sets`, and returns `result`.
    pub(super) fn enqueue<'py>(
        slf: &Bound<'py, Self>,
        pipeline: &Bound<'py, BasePipeline>,
        query: &Bound<'py, PyAny>,
        parameter_sets: &[Option<Bound<'py, PyAny>>],
        options: QueueOptions,
    ) -> PyResult<Py<PyAny>> {
        let (py, this) = (slf.py(), slf.get());
        let enqueue = || {
            let (connection, binding, mut context) = this.reset_results(py)?;
            context.binary_results = options.binary.unwrap_or(context.binary_results);
            if connection.get().is_released() {
                return Err(errors::build_connection_closed_error());
            }
            let has_params = parameter_sets.iter().any(Option::is_some);
            let statement = Statement::new(query, has_params, binding, slf, &context)?;
            let executions = parameter_sets
                .iter()
                .map(|params| statement.build_single_query(py, params.as_ref()))
                .collect::<PyResult<Vec<_>>>()?;
            let sql = executions.last().map(|query| query.sql.clone());
            this.state.set(|state| &mut state.last_sql, sql);
            let collector = ResultCollector::new(context, options.counts_only);
            Ok(pipeline
                .get()
                .enqueue(slf.clone().unbind(), executions, collector))
        };
        match enqueue() {
            Ok(is_full) if is_full || options.flushes => {
                BasePipeline::flush(pipeline, FlushEnd::Flush, options.result)
            }
            outcome => this
                .io_mode()
                .return_ready(py, outcome.map(|_| options.result)),
        }
    }

    /// If the cursor's statement is still queued, sends it, and then calls the native `method`.
    #[cold]
    pub(super) fn fetch_after_flush(
        slf: &Bound<'_, Self>,
        method: &str,
        size: Option<usize>,
    ) -> Option<PyResult<Py<PyAny>>> {
        let (py, this) = (slf.py(), slf.get());
        this.state
            .with(|state| state.results.queued_id.filter(|_| !state.closed))?;
        let pipeline = this.get_pipeline(py)?;
        let name = intern!(py, "_call_after_flush");
        Some(
            py.get_type::<Self>()
                .getattr(method)
                .and_then(|method| match size {
                    Some(size) => pipeline.call_method1(name, (method, slf, size)),
                    None => pipeline.call_method1(name, (method, slf)),
                })
                .map(Bound::unbind),
        )
    }
}

pub(super) struct QueueOptions {
    pub counts_only: bool,
    /// The caller reads the results' attributes next.
    pub flushes: bool,
    /// Overrides the cursor's format.
    pub binary: Option<bool>,
    pub result: Py<PyAny>,
}
