//! A request's results, decoded while the server is still sending them.

use pyo3::prelude::*;
use pyo3::types::PyList;
use rpool_core::{Columns, CommandTag, Row, RowStore, Rows};

use crate::values::Context;
use crate::values::load::{Decoder, DecoderScope};
use rpool_core::types::TypeCatalog;

/// The result of one statement.
#[derive(Default)]
pub struct ResultSet {
    pub table: Option<Table>,
    pub tag: CommandTag,
    pub rowcount: Option<u64>,
}

pub struct Table {
    pub columns: Columns,
    /// Tuples. A row that could not be decoded is the exception to raise when it is fetched.
    pub rows: Py<PyList>,
    pub has_decode_errors: bool,
    /// It only describes the columns of a COPY TO, and has no rows to fetch.
    pub is_copy: bool,
}

impl Table {
    pub fn new(py: Python<'_>, columns: Columns) -> Self {
        Self {
            columns,
            rows: PyList::empty(py).unbind(),
            has_decode_errors: false,
            is_copy: false,
        }
    }

    pub fn append<'a>(
        &mut self,
        py: Python<'_>,
        context: &Context,
        decoders: &[Decoder],
        rows: impl Iterator<Item = Row<'a>>,
    ) -> PyResult<()> {
        let (loader, list) = (context.create_loader(py), self.rows.bind(py));
        for row in rows {
            let row = loader.load_row(decoders, &row).or_else(|error| {
                if !error.is_instance_of::<pyo3::exceptions::PyException>(py) {
                    return Err(error);
                }
                self.has_decode_errors = true;
                Ok(error.into_value(py).into_bound(py).into_any())
            });
            list.append(row?)?;
        }
        Ok(())
    }
}

enum RowSink {
    Discard,
    Decode(Vec<Decoder>),
    /// Rows are decoded after the request: a column's type is not loaded, a SET preceded them, or
    /// they reach a loader class, which may use the connection.
    Buffer(RowStore),
}

pub struct ResultCollector {
    pub context: Context,
    pub catalog: TypeCatalog,
    results: Vec<ResultSet>,
    /// Whether to keep only the total row count of a batch.
    counts_only: bool,
    after_set: bool,
    table: Option<Table>,
    sink: RowSink,
    /// Undecoded rows, with the index of their result in `results`.
    buffered_rows: Vec<(usize, RowStore)>,
    requested_oids: Vec<u32>,
}

impl ResultCollector {
    pub fn new(context: Context, counts_only: bool) -> Self {
        Self {
            context,
            catalog: TypeCatalog::default(),
            results: Vec::new(),
            counts_only,
            after_set: false,
            table: None,
            sink: RowSink::Discard,
            buffered_rows: Vec::new(),
            requested_oids: Vec::new(),
        }
    }

    pub fn start_table(
        &mut self,
        py: Python<'_>,
        columns: Columns,
        connection: &rpool_core::Connection,
    ) -> PyResult<()> {
        if self.counts_only {
            return Ok(());
        }
        let has_all_types = |catalog: &TypeCatalog| {
            columns
                .iter()
                .all(|column| catalog.find_missing_type(column.type_oid).is_none())
        };
        let is_decodable = has_all_types(&self.catalog) || {
            self.catalog = connection.get_type_catalog();
            has_all_types(&self.catalog)
        };
        let loader = self.context.create_loader(py);
        let mut is_deferred = !is_decodable || self.after_set;
        for column in columns.iter() {
            let binary = column.binary && self.context.binary_results;
            is_deferred = is_deferred
                || loader.may_use_loader_class(
                    column.type_oid,
                    DecoderScope::new(&self.catalog, binary),
                )?;
        }
        self.sink = match is_deferred {
            false => RowSink::Decode(loader.build_decoders(&columns, &self.catalog)?),
            true => RowSink::Buffer(RowStore::new()),
        };
        self.table = Some(Table::new(py, columns));
        Ok(())
    }

    pub fn add_rows(&mut self, py: Python<'_>, rows: &Rows<'_>) -> PyResult<()> {
        match (&mut self.sink, &mut self.table) {
            (RowSink::Decode(decoders), Some(table)) => {
                table.append(py, &self.context, decoders, rows.iter())?
            }
            (RowSink::Buffer(store), _) => store.extend(rows),
            _ => {}
        }
        Ok(())
    }

    pub fn complete_result(&mut self, py: Python<'_>, tag: CommandTag) {
        self.after_set |= matches!(tag.as_str(), "SET" | "RESET");
        let table = self.table.take();
        let mut rowcount = table
            .as_ref()
            .map(|table| table.rows.bind(py).len() as u64)
            .or_else(|| tag.rows());
        if let RowSink::Buffer(store) = std::mem::replace(&mut self.sink, RowSink::Discard) {
            rowcount = Some(store.len() as u64);
            if !store.is_empty() {
                self.buffered_rows.push((self.results.len(), store));
            }
        }
        if self.counts_only {
            let previous_count = self.results.pop().and_then(|result| result.rowcount);
            rowcount = Some(previous_count.unwrap_or(0) + rowcount.unwrap_or(0));
        }
        self.results.push(ResultSet {
            table,
            tag,
            rowcount,
        });
    }

    /// Returns the types to look up next. Each OID is returned once, even if `pg_type` lacks it.
    pub fn take_unknown_types(&mut self) -> Vec<u32> {
        let tables = self
            .buffered_rows
            .iter()
            .filter_map(|(index, _)| self.results[*index].table.as_ref());
        let columns = tables.flat_map(|table| table.columns.iter());
        let mut unknown: Vec<u32> = columns
            .filter_map(|column| self.catalog.find_missing_type(column.type_oid))
            .filter(|oid| !self.requested_oids.contains(oid))
            .collect();
        unknown.sort_unstable();
        unknown.dedup();
        self.requested_oids.extend(&unknown);
        unknown
    }

    pub fn finish(mut self, py: Python<'_>) -> PyResult<Vec<ResultSet>> {
        for (index, store) in self.buffered_rows {
            if let Some(table) = &mut self.results[index].table {
                let decoders = self
                    .context
                    .create_loader(py)
                    .build_decoders(&table.columns, &self.catalog)?;
                table.append(
                    py,
                    &self.context,
                    &decoders,
                    (0..).map_while(|row| store.get(row)),
                )?;
            }
        }
        Ok(self.results)
    }
}
