//! The Python methods of `BaseCursor`.

use std::sync::Arc;

use pyo3::exceptions::{PyIndexError, PyStopAsyncIteration};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyString, PyTuple};
use pyo3::{PyTraverseError, PyVisit, intern};
use rpool_core::{Columns, Params, Query, Request};

use super::execution::Execution;
use super::pipeline::QueueOptions;
use super::transfer::{Transfer, build_copy_request};
use crate::column::Column;
use crate::connection::BaseConnection;
use crate::connection::raw_query::{ColumnFields, convert_columns};
use crate::cpython;

use crate::errors::{NotSupportedError, ProgrammingError};
use crate::mutex::StateMutex;
use crate::results::{ResultCollector, ResultSet};
use crate::statement::{Binding, Statement};
use crate::values::adapters::InheritedAdapters;
use crate::values::is_truthy;
use crate::values::settings::Settings;
use crate::wait::IoMode;

use super::{BaseCursor, State, build_cursor_closed_error};

#[pymethods]
impl BaseCursor {
    #[new]
    #[pyo3(signature = (*_args, **_kwargs))]
    fn new(_args: &Bound<'_, PyTuple>, _kwargs: Option<&Bound<'_, PyDict>>) -> Self {
        Self {
            state: StateMutex::default(),
        }
    }

    #[pyo3(signature = (connection, *, row_factory = None))]
    fn __init__(
        slf: &Bound<'_, Self>,
        connection: Py<BaseConnection>,
        row_factory: Option<Py<PyAny>>,
    ) -> PyResult<()> {
        let py = slf.py();
        let binding = match slf.getattr(intern!(py, "_binding"))?.extract()? {
            "client" => Binding::Client,
            "raw" => Binding::Raw,
            _ => Binding::Server,
        };
        let (io_mode, row_factory, adapters) = connection.get().with_defaults(|defaults| {
            (
                defaults.io_mode,
                row_factory.or_else(|| Some(defaults.row_factory.clone_ref(py))),
                defaults.adapters.inherit(py),
            )
        });
        let state = State {
            connection: Some(connection),
            io_mode,
            binding,
            row_factory,
            adapters: Some(adapters),
            arraysize: 1,
            ..State::default()
        };
        slf.get().state.set(|state| state, state);
        Ok(())
    }

    /// Executes a query, and returns this cursor. rpool selects what to prepare.
    #[pyo3(signature = (query, params = None, *, prepare = None, binary = None))]
    pub fn execute(
        slf: &Bound<'_, Self>,
        query: &Bound<'_, PyAny>,
        params: Option<&Bound<'_, PyAny>>,
        prepare: Option<bool>,
        binary: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Py<PyAny>> {
        let py = slf.py();
        if let Some(pipeline) = slf.get().get_pipeline(py) {
            let options = QueueOptions {
                counts_only: false,
                flushes: false,
                binary: binary.map(is_truthy).transpose()?,
                result: slf.clone().into_any().unbind(),
            };
            return Self::enqueue(slf, &pipeline, query, &[params.cloned()], options);
        }
        let job = slf
            .get()
            .reset_results(py)
            .and_then(|(connection, binding, mut context)| {
                context.override_format(binary)?;
                let binding = match (prepare, params) {
                    (Some(false), None) if !context.binary_results => Binding::Client,
                    _ => binding,
                };
                let request = Statement::new(query, params.is_some(), binding, slf, &context)?
                    .build_request(py, params)?;
                slf.get().record_sql(&request);
                let begin = connection.get().implicit_begin();
                Ok(Execution::new(
                    connection,
                    begin,
                    request,
                    slf.clone().unbind(),
                    ResultCollector::new(context, false),
                    true,
                ))
            });
        slf.get().io_mode().run(py, job)
    }

    /// Executes a query for each parameter set, atomically and in one round trip.
    #[pyo3(signature = (query, params_seq, *, returning = false))]
    fn executemany(
        slf: &Bound<'_, Self>,
        query: &Bound<'_, PyAny>,
        params_seq: &Bound<'_, PyAny>,
        returning: bool,
    ) -> PyResult<Py<PyAny>> {
        let (py, this) = (slf.py(), slf.get());
        let mut params_seq = params_seq.clone();
        if let Some(pipeline) = this.get_pipeline(py) {
            let parameter_sets: Vec<_> = params_seq
                .try_iter()?
                .map(|params| params.map(Some))
                .collect::<PyResult<_>>()?;
            if !parameter_sets.is_empty() {
                let options = QueueOptions {
                    counts_only: !returning,
                    flushes: returning,
                    binary: None,
                    result: py.None(),
                };
                return Self::enqueue(slf, &pipeline, query, &parameter_sets, options);
            }
            params_seq = PyTuple::empty(py).into_any();
        }
        let job = this
            .reset_results(py)
            .and_then(|(connection, binding, context)| {
                let Some(request) = Statement::new(query, true, binding, slf, &context)?
                    .build_batch(&params_seq)?
                else {
                    this.set_results(
                        vec![ResultSet {
                            rowcount: Some(0),
                            ..ResultSet::default()
                        }],
                        context.settings,
                    );
                    return Ok(None);
                };
                this.record_sql(&request);
                let begin = connection.get().implicit_begin();
                Ok(Some(Execution::new(
                    connection,
                    begin,
                    request,
                    slf.clone().unbind(),
                    ResultCollector::new(context, !returning),
                    false,
                )))
            });
        match job.transpose() {
            Some(job) => this.io_mode().run(py, job),
            None => this.io_mode().return_ready(py, Ok(py.None())),
        }
    }

    /// As `execute`, but SQL with several statements is an error. It is not for use in a pipeline.
    #[pyo3(signature = (query, params, binds_on_server = false))]
    fn _execute_single(
        slf: &Bound<'_, Self>,
        query: &Bound<'_, PyAny>,
        params: Option<&Bound<'_, PyAny>>,
        binds_on_server: bool,
    ) -> PyResult<Py<PyAny>> {
        let (py, this) = (slf.py(), slf.get());
        let job = this
            .reset_results(py)
            .and_then(|(connection, binding, context)| {
                let binding = if binds_on_server {
                    Binding::Server
                } else {
                    binding
                };
                let request = Statement::new(query, params.is_some(), binding, slf, &context)?
                    .build_single_query(py, params)
                    .map(Request::Query)?;
                this.record_sql(&request);
                let (begin, cursor) = (connection.get().implicit_begin(), slf.clone().unbind());
                let collector = ResultCollector::new(context, false);
                Ok(Execution::new(
                    connection, begin, request, cursor, collector, true,
                ))
            });
        this.io_mode().run(py, job)
    }

    /// Executes `sql` without parameters and without an implicit BEGIN.
    #[pyo3(signature = (sql, binary = None))]
    fn _run_script(
        slf: &Bound<'_, Self>,
        sql: &str,
        binary: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Py<PyAny>> {
        if let Some(pipeline) = slf.get().get_pipeline(slf.py()) {
            let query = PyString::new(slf.py(), sql);
            let options = QueueOptions {
                counts_only: false,
                flushes: true,
                binary: None,
                result: slf.clone().into_any().unbind(),
            };
            return Self::enqueue(slf, &pipeline, &query, &[None], options);
        }
        let job = slf
            .get()
            .reset_results(slf.py())
            .and_then(|(connection, _, mut context)| {
                context.override_format(binary)?;
                let sql = context.settings.encode_sql(slf.py(), sql.as_bytes())?;
                let request = match context.binary_results {
                    true => Request::Query(Query {
                        binary_results: true,
                        ..Query::new(sql, Params::new())
                    }),
                    false => Request::Script(sql),
                };
                Ok(Execution::new(
                    connection,
                    None,
                    request,
                    slf.clone().unbind(),
                    ResultCollector::new(context, false),
                    true,
                ))
            });
        slf.get().io_mode().run(slf.py(), job)
    }

    /// Returns the query with its parameters merged as literals.
    #[pyo3(signature = (query, params = None))]
    fn mogrify<'py>(
        slf: &Bound<'py, Self>,
        query: &Bound<'_, PyAny>,
        params: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (_, _, context) = slf.get().get_context(slf.py())?;
        let statement = Statement::new(query, params.is_some(), Binding::Client, slf, &context)?;
        cpython::build_string(slf.py(), &statement.merge_literals(slf.py(), params)?)
    }

    fn _create_copy(slf: &Bound<'_, Self>, sql: &str) -> PyResult<Transfer> {
        if slf.get().get_pipeline(slf.py()).is_some() {
            return Err(NotSupportedError::new_err(
                "COPY cannot be used in a pipeline",
            ));
        }
        let (connection, _, context) = slf.get().reset_results(slf.py())?;
        let request = build_copy_request(slf.py(), &context.settings, sql)?;
        slf.get().record_sql(&request);
        Ok(Transfer::new(
            connection,
            slf.clone().unbind(),
            context,
            request,
            true,
        ))
    }

    fn _create_stream(
        slf: &Bound<'_, Self>,
        query: &Bound<'_, PyAny>,
        params: Option<&Bound<'_, PyAny>>,
        binary: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Transfer> {
        if slf.get().get_pipeline(slf.py()).is_some() {
            return Err(ProgrammingError::new_err(
                "stream() cannot be used in a pipeline",
            ));
        }
        let (connection, binding, mut context) = slf.get().reset_results(slf.py())?;
        context.override_format(binary)?;
        let request = Statement::new(query, params.is_some(), binding, slf, &context)?
            .build_request(slf.py(), params)?;
        Ok(Transfer::new(
            connection,
            slf.clone().unbind(),
            context,
            request,
            false,
        ))
    }

    /// The next row, or `None`.
    fn fetchone(slf: &Bound<'_, Self>) -> PyResult<Py<PyAny>> {
        let py = slf.py();
        let row = Self::fetch_one_row(slf).map(|row| row.map_or_else(|| py.None(), Bound::unbind));
        Self::return_fetched(slf, row, "fetchone", None)
    }

    /// The next `size` rows, or `arraysize` of them.
    #[pyo3(signature = (size = None))]
    fn fetchmany(slf: &Bound<'_, Self>, size: Option<usize>) -> PyResult<Py<PyAny>> {
        let count = size
            .filter(|&size| size > 0)
            .unwrap_or_else(|| slf.get().get_arraysize());
        Self::return_fetched(slf, Self::fetch_rows(slf, count), "fetchmany", Some(count))
    }

    /// The remaining rows.
    fn fetchall(slf: &Bound<'_, Self>) -> PyResult<Py<PyAny>> {
        Self::return_fetched(slf, Self::fetch_rows(slf, usize::MAX), "fetchall", None)
    }

    fn __iter__(slf: Bound<'_, Self>) -> PyResult<Bound<'_, Self>> {
        slf.get()
            .io_mode()
            .require(IoMode::Blocking, "for")
            .map(|()| slf)
    }

    fn __next__<'py>(slf: &Bound<'py, Self>) -> PyResult<Option<Bound<'py, PyAny>>> {
        Self::fetch_one_row(slf).or_else(|error| {
            // Fetching no row sends a queued statement.
            Self::fetch_after_flush(slf, "_load_result", None).ok_or(error)??;
            Self::fetch_one_row(slf)
        })
    }

    /// Sends the cursor's statement if it is queued in a pipeline. Raises unless it has rows.
    fn _load_result(slf: &Bound<'_, Self>) -> PyResult<Py<PyAny>> {
        let result = slf.get().take_rows(slf.py(), 0).map(|_| slf.py().None());
        Self::return_fetched(slf, result, "_load_result", None)
    }

    fn __aiter__(slf: Bound<'_, Self>) -> PyResult<Bound<'_, Self>> {
        slf.get()
            .io_mode()
            .require(IoMode::Async, "for")
            .map(|()| slf)
    }

    fn __anext__(slf: &Bound<'_, Self>) -> PyResult<Py<PyAny>> {
        let row = Self::fetch_one_row(slf)
            .and_then(|row| row.ok_or_else(|| PyStopAsyncIteration::new_err(())));
        Self::return_fetched(slf, row.map(Bound::unbind), "__anext__", None)
    }

    /// Moves to the next result and returns `True`, or returns `None` if there is none.
    fn nextset(&self) -> Option<bool> {
        let next = self.state.with(|state| state.results.current + 1);
        self._select_result(next as isize).ok().map(|()| true)
    }

    fn _select_result(&self, index: isize) -> PyResult<()> {
        let _old_maker = self.state.with(|State { results, .. }| {
            let count = results.sets.len();
            let expected = if index < 0 {
                count.checked_add_signed(index)
            } else {
                Some(index.unsigned_abs())
            };
            results.current = expected
                .filter(|&expected| expected < count)
                .ok_or_else(|| {
                    PyIndexError::new_err(format!("index {index} out of range: {count} results"))
                })?;
            results.position = 0;
            PyResult::Ok(results.maker.take())
        })?;
        Ok(())
    }

    fn _seek(&self, py: Python<'_>, position: isize) -> PyResult<()> {
        let length = self.take_rows(py, 0)?.rows.len();
        let position = usize::try_from(position)
            .ok()
            .filter(|&position| position < length);
        let position = position.ok_or_else(|| PyIndexError::new_err("position out of bounds"))?;
        self.state.with(|state| state.results.position = position);
        Ok(())
    }

    /// Frees the results. The cursor cannot be used again.
    fn close(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        // The counts stay readable, as frameworks read them after closing.
        let _tables: Vec<_> = self.state.with(|state| {
            state.closed = true;
            state
                .results
                .sets
                .iter_mut()
                .filter_map(|result| result.table.take())
                .collect()
        });
        self.io_mode().return_ready(py, Ok(py.None()))
    }

    fn __enter__(slf: Bound<'_, Self>) -> PyResult<Bound<'_, Self>> {
        slf.get()
            .io_mode()
            .require(IoMode::Blocking, "with")
            .map(|()| slf)
    }

    #[pyo3(signature = (*_details))]
    fn __exit__<'py>(
        slf: &Bound<'py, Self>,
        _details: &Bound<'_, PyTuple>,
    ) -> PyResult<Bound<'py, PyAny>> {
        slf.call_method0(intern!(slf.py(), "close"))
    }

    fn __aenter__(slf: &Bound<'_, Self>) -> PyResult<Py<PyAny>> {
        slf.get().io_mode().require(IoMode::Async, "with")?;
        IoMode::Async.return_ready(slf.py(), Ok(slf.clone().into_any().unbind()))
    }

    #[pyo3(signature = (*_details))]
    fn __aexit__<'py>(
        slf: &Bound<'py, Self>,
        _details: &Bound<'_, PyTuple>,
    ) -> PyResult<Bound<'py, PyAny>> {
        slf.call_method0(intern!(slf.py(), "close"))
    }

    #[getter]
    fn description(&self, py: Python<'_>) -> PyResult<Option<Vec<Column>>> {
        let conversions = self
            .state
            .with(|state| state.adapters.as_ref()?.get_conversions(py).ok());
        let describe = |(columns, settings): (Columns, Arc<Settings>)| {
            columns
                .iter()
                .map(|column| {
                    Column::new(
                        settings.decode_string(py, &column.name)?,
                        column,
                        conversions.as_ref().map(Py::get),
                    )
                })
                .collect()
        };
        self.get_columns().map(describe).transpose()
    }

    /// The names of the columns, for row factories.
    #[getter]
    fn _names<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let Some((columns, settings)) = self.get_columns() else {
            return Ok(PyTuple::empty(py).into_any());
        };
        let names = columns.iter().map(|column| {
            settings
                .decode_string(py, &column.name)
                .map(Bound::into_any)
        });
        cpython::build_tuple(py, columns.len(), names)
    }

    #[getter]
    fn _last_sql<'py>(&self, py: Python<'py>) -> Option<Bound<'py, PyBytes>> {
        let sql = self.state.with(|state| state.last_sql.clone())?;
        Some(PyBytes::new(py, sql.as_bytes()))
    }

    /// The current result's command tag, columns and row count.
    fn _describe_result<'py>(
        &self,
        py: Python<'py>,
    ) -> Option<(String, Option<Vec<ColumnFields<'py>>>, usize)> {
        let (tag, table) = self.with_current_result(|result| {
            let table = result.table.as_ref();
            let table = table.map(|table| (table.columns.clone(), table.rows.bind(py).clone()));
            Some((result.tag.as_str().to_owned(), table))
        })?;
        let row_count = table.as_ref().map_or(0, |(_, rows)| rows.len());
        Some((
            tag,
            table.map(|(columns, _)| convert_columns(py, &columns)),
            row_count,
        ))
    }

    #[getter]
    fn rowcount(&self) -> i64 {
        self.with_current_result(|result| result.rowcount?.try_into().ok())
            .unwrap_or(-1)
    }

    #[getter]
    fn rownumber(&self) -> Option<usize> {
        self.with_current_result(|result| result.table.as_ref().map(drop))?;
        Some(self.state.with(|state| state.results.position))
    }

    #[getter]
    fn statusmessage(&self) -> Option<String> {
        self.with_current_result(|result| Some(result.tag.as_str().to_owned()))
            .filter(|tag| !tag.is_empty())
    }

    #[getter]
    fn closed(&self) -> bool {
        self.state.with(|state| state.closed)
    }

    #[getter]
    fn connection(&self, py: Python<'_>) -> PyResult<Py<BaseConnection>> {
        let connection = self.state.with(|state| {
            state
                .connection
                .as_ref()
                .map(|connection| connection.clone_ref(py))
        });
        connection.ok_or_else(build_cursor_closed_error)
    }

    /// The format of results, unless `execute` is given `binary`.
    #[getter]
    fn get_format<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let binary = self.state.with(|state| state.binary);
        imported!(py, "rpool.pq", "Format")?.call1((u8::from(binary),))
    }

    #[setter]
    fn set_format(&self, value: u8) {
        self.state.with(|state| state.binary = value != 0);
    }

    #[getter]
    fn get_arraysize(&self) -> usize {
        self.state.with(|state| state.arraysize)
    }

    #[setter]
    fn set_arraysize(&self, value: usize) {
        self.state.with(|state| state.arraysize = value);
    }

    #[getter]
    fn get_row_factory(&self, py: Python<'_>) -> Option<Py<PyAny>> {
        self.state.with(|state| {
            state
                .row_factory
                .as_ref()
                .map(|factory| factory.clone_ref(py))
        })
    }

    #[setter]
    fn set_row_factory(&self, value: Py<PyAny>) {
        self.state.set(|state| &mut state.row_factory, Some(value));
        self.state.set(|state| &mut state.results.maker, None);
    }

    /// This cursor's own conversions. They start as a copy of the connection's, or of those assigned.
    #[getter]
    fn get_adapters(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        let inherited = self
            .state
            .with(|state| Some(state.adapters.as_ref()?.clone_ref(py)));
        let owned = inherited
            .ok_or_else(build_cursor_closed_error)?
            .into_owned(py)?;
        self.state
            .set(|state| &mut state.adapters, Some(owned.clone_ref(py)));
        Ok(owned.get_map(py))
    }

    #[setter]
    fn set_adapters(&self, value: Py<PyAny>) {
        self.state.set(
            |state| &mut state.adapters,
            Some(InheritedAdapters::new(value)),
        );
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.state.traverse(|state| {
            visit.call(&state.connection)?;
            visit.call(&state.row_factory)?;
            visit.call(&state.results.maker)?;
            state
                .adapters
                .iter()
                .try_for_each(|adapters| adapters.traverse(&visit))
        })
    }

    fn __clear__(&self) {
        self.state.set(|state| state, State::default());
    }
}
