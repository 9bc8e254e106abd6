//! Builds a request from SQL with `%s` or `%(name)s` placeholders, and its parameters.

use std::io::Write;
use std::ops::Range;
use std::sync::{Arc, LazyLock};

use foldhash::HashMap;
use pyo3::exceptions::{PyKeyError, PyTypeError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyBytes, PyDict, PyList, PyMapping, PySequence, PyString, PyTuple};
use rpool_core::{BoundedCache, Params, Query, Request, Sql};

use crate::errors::{self, ProgrammingError};
use crate::mutex::StateMutex;
use crate::values::{Context, Format};

const MAX_CACHED_TEXT_BYTES: usize = 16 << 10;
/// For each of the two caches. An entry weighs its text's length plus `ENTRY_OVERHEAD`.
const MAX_CACHE_BYTES: usize = 4 << 20;
const ENTRY_OVERHEAD: usize = 256;

type TemplateCache = StateMutex<BoundedCache<Arc<str>, Arc<Template>>>;

/// Indexed by whether `%` starts a placeholder.
static CACHES: LazyLock<[TemplateCache; 2]> =
    LazyLock::new(|| [(); 2].map(|()| StateMutex::new(BoundedCache::new(MAX_CACHE_BYTES))));

/// Where a cursor's parameters are bound.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Binding {
    #[default]
    Server,
    Client,
    /// On the server, with PostgreSQL's own `$1` placeholders.
    Raw,
}

struct Template {
    text: Arc<str>,
    /// Each range of `text`, and the index of the parameter that follows it.
    pieces: Vec<(Range<usize>, Option<usize>)>,
    /// The parameters' names. Empty if they are positional.
    names: Vec<Py<PyString>>,
    /// The format that each parameter's placeholder requests.
    formats: Vec<Format>,
    /// With `$1` placeholders, in UTF-8.
    numbered_sql: Sql,
}

impl Template {
    fn get_or_parse(py: Python<'_>, text: &str, placeholders: bool) -> PyResult<Arc<Self>> {
        if text.len() > MAX_CACHED_TEXT_BYTES {
            return Self::parse(py, text, placeholders).map(Arc::new);
        }
        let cache = &CACHES[usize::from(placeholders)];
        if let Some(template) = cache.with(|cache| cache.get(text).cloned()) {
            return Ok(template);
        }
        let template = Arc::new(Self::parse(py, text, placeholders)?);
        let (key, weight) = (template.text.clone(), text.len() + ENTRY_OVERHEAD);
        let _evicted = cache.with(|cache| cache.insert(key, template.clone(), weight));
        Ok(template)
    }

    fn parse(py: Python<'_>, text: &str, placeholders: bool) -> PyResult<Self> {
        let mut pieces = Vec::new();
        let (mut names, mut formats) = (Vec::new(), Vec::new());
        let mut indexes = HashMap::default();
        let (mut start, mut positional) = (0, 0);
        while let Some(percent) = text[start..]
            .find('%')
            .filter(|_| placeholders)
            .map(|offset| start + offset)
        {
            let rest = &text[percent + 1..];
            if rest.starts_with('%') {
                pieces.push((start..percent + 1, None));
                start = percent + 2;
                continue;
            }
            let (name, rest) = match rest.strip_prefix('(').and_then(|rest| rest.split_once(')')) {
                Some((name, rest)) => (Some(name), rest),
                None => (None, rest),
            };
            let Some(format) = rest.bytes().next().and_then(Format::from_letter) else {
                let found: String = text[percent..].chars().take(12).collect();
                return Err(ProgrammingError::new_err(format!(
                    "only '%s' and '%(name)s' are placeholders, got {found:?}: write '%%' for a percent sign"
                )));
            };
            let index = match name {
                Some(name) => *indexes.entry(name).or_insert_with(|| {
                    names.push(PyString::new(py, name).unbind());
                    names.len() - 1
                }),
                None => {
                    positional += 1;
                    positional - 1
                }
            };
            if index == formats.len() {
                formats.push(format);
            }
            if let Some(name) = name
                && positional == 0
                && formats[index] != format
            {
                return Err(ProgrammingError::new_err(format!(
                    "the placeholder '{name}' cannot have different formats"
                )));
            }
            pieces.push((start..percent, Some(index)));
            start = text.len() - rest.len() + 1;
        }
        if positional > 0 && !names.is_empty() {
            return Err(ProgrammingError::new_err(
                "positional and named placeholders cannot be mixed",
            ));
        }
        pieces.push((start..text.len(), None));
        let numbered_sql = merge_pieces(text, &pieces, |index, sql| {
            Ok(write!(sql, "${}", index + 1)?)
        })?;
        Ok(Self {
            text: text.into(),
            pieces,
            formats,
            names,
            numbered_sql: Sql::new(&numbered_sql)
                .map_err(|error| errors::convert_error(py, error))?,
        })
    }

    /// Calls `callback` with each parameter's value, in order. `allows_any_count` skips the check
    /// of their count.
    fn for_each_value<'py>(
        &self,
        params: &Bound<'py, PyAny>,
        allows_any_count: bool,
        mut callback: impl FnMut(&Bound<'py, PyAny>) -> PyResult<()>,
    ) -> PyResult<()> {
        let params_type = params.get_type();
        if !is_sequence(params) {
            if !params.is_instance_of::<PyDict>() && params.cast::<PyMapping>().is_err() {
                return Err(PyTypeError::new_err(format!(
                    "query parameters should be a sequence or a mapping, got {}",
                    params_type.name()?
                )));
            }
            if self.names.len() < self.formats.len() || allows_any_count {
                return Err(PyTypeError::new_err(
                    "positional placeholders require a sequence of parameters",
                ));
            }
            return self
                .names
                .iter()
                .try_for_each(|name| match params.get_item(name) {
                    Err(error) if error.is_instance_of::<PyKeyError>(params.py()) => Err(
                        ProgrammingError::new_err(format!("query parameter missing: {name}")),
                    ),
                    value => callback(&value?),
                });
        }
        if !self.names.is_empty() {
            return Err(PyTypeError::new_err(
                "named placeholders require a mapping of parameters",
            ));
        }
        let mut count = 0;
        let mut count_and_call = |value: &Bound<'py, PyAny>| {
            count += 1;
            callback(value)
        };
        if let Ok(tuple) = params.cast_exact::<PyTuple>() {
            tuple.as_slice().iter().try_for_each(count_and_call)?;
        } else if let Ok(list) = params.cast_exact::<PyList>() {
            list.iter().try_for_each(|value| count_and_call(&value))?;
        } else {
            params
                .try_iter()?
                .try_for_each(|value| count_and_call(&value?))?;
        }
        if count != self.formats.len() && !allows_any_count {
            return Err(ProgrammingError::new_err(format!(
                "the query has {} placeholders but {count} parameters were passed",
                self.formats.len()
            )));
        }
        Ok(())
    }
}

fn is_sequence(params: &Bound<'_, PyAny>) -> bool {
    params.is_instance_of::<PyTuple>()
        || params.is_instance_of::<PyList>()
        || !(params.is_instance_of::<PyDict>()
            || params.is_instance_of::<PyString>()
            || params.is_instance_of::<PyBytes>()
            || params.is_instance_of::<PyByteArray>()
            || params.cast::<PySequence>().is_err())
}

fn merge_pieces(
    text: &str,
    pieces: &[(Range<usize>, Option<usize>)],
    mut fill: impl FnMut(usize, &mut Vec<u8>) -> PyResult<()>,
) -> PyResult<Vec<u8>> {
    let mut sql = Vec::with_capacity(text.len() + 8 * pieces.len());
    for (range, parameter) in pieces {
        sql.extend_from_slice(&text.as_bytes()[range.clone()]);
        if let Some(index) = parameter {
            fill(*index, &mut sql)?;
        }
    }
    Ok(sql)
}

/// A parsed statement, to which parameters can be bound.
pub struct Statement<'a> {
    template: Arc<Template>,
    binding: Binding,
    context: &'a Context,
    /// The parameters, if the query is a template string.
    template_values: Option<Py<PyAny>>,
}

impl<'a> Statement<'a> {
    /// `query` is a `str`, `bytes`, or an `sql` object or template, which is composed for `cursor`.
    pub fn new(
        query: &Bound<'_, PyAny>,
        has_params: bool,
        binding: Binding,
        cursor: &Bound<'_, PyAny>,
        context: &'a Context,
    ) -> PyResult<Self> {
        let py = query.py();
        let placeholders = has_params && binding != Binding::Raw;
        let text = if let Ok(text) = query.cast::<PyString>() {
            text.clone()
        } else if let Ok(bytes) = query.cast::<PyBytes>() {
            context.settings.decode_string(py, bytes.as_bytes())?
        } else if let Some(compose) = query.getattr_opt(intern!(py, "_compose"))? {
            compose.call1((cursor, placeholders))?.cast_into()?
        } else {
            let convert = imported!(py, "rpool.sql", "_convert_query")?;
            let (fragment, values): (Bound<'_, PyAny>, Option<Bound<'_, PyList>>) = convert
                .call1((query, has_params.then(|| PyList::empty(py))))?
                .extract()?;
            if has_params || values.is_none() {
                return Self::new(&fragment, has_params, binding, cursor, context);
            }
            if binding == Binding::Raw {
                return Err(errors::NotSupportedError::new_err(
                    "a raw cursor does not take template strings",
                ));
            }
            return Ok(Self {
                template_values: values.map(|values| values.into_any().unbind()),
                ..Self::new(&fragment, true, binding, cursor, context)?
            });
        };
        let template = Template::get_or_parse(py, text.to_str()?, placeholders)?;
        Ok(Self {
            template,
            binding,
            context,
            template_values: None,
        })
    }

    /// The SQL in UTF-8, with the parameters written into it as literals.
    pub fn merge_literals<'py>(
        &self,
        py: Python<'py>,
        params: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<Vec<u8>> {
        let params = params.or(self.template_values.as_ref().map(|values| values.bind(py)));
        let template = &self.template;
        let mut literals = Vec::new();
        let mut ends = vec![0];
        if let Some(params) = params {
            let dumper = self.context.create_dumper(params.py());
            template.for_each_value(params, false, |value| {
                dumper.write_literal(value, &mut literals)?;
                ends.push(literals.len());
                Ok(())
            })?;
        }
        merge_pieces(&template.text, &template.pieces, |index, sql| {
            sql.extend_from_slice(&literals[ends[index]..ends[index + 1]]);
            Ok(())
        })
    }

    pub fn build_request<'py>(
        &self,
        py: Python<'py>,
        params: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<Request> {
        if self.binding == Binding::Client {
            return self.build_script(py, &self.merge_literals(py, params)?);
        }
        let params = self.build_optional_params(py, params)?;
        let sql = &self.template.numbered_sql;
        if params.is_empty()
            && !self.context.binary_results
            && !(sql.is_single_statement() && sql.is_cacheable())
        {
            return self.encode_sql(py).map(Request::Script);
        }
        self.build_query(py, params, Vec::new()).map(Request::Query)
    }

    /// Builds a query of the extended protocol, in which the server rejects a second statement.
    pub fn build_single_query<'py>(
        &self,
        py: Python<'py>,
        params: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<Query> {
        if self.binding == Binding::Client {
            let sql = self
                .context
                .settings
                .encode_sql(py, &self.merge_literals(py, params)?)?;
            return Ok(Query {
                binary_results: self.context.binary_results,
                ..Query::new(sql, Params::new())
            });
        }
        self.build_query(py, self.build_optional_params(py, params)?, Vec::new())
    }

    /// Builds one request that runs the statement for each parameter set. `None` if there is no
    /// set.
    pub fn build_batch(&self, parameter_sets: &Bound<'_, PyAny>) -> PyResult<Option<Request>> {
        let py = parameter_sets.py();
        let parameter_sets = parameter_sets.try_iter()?;
        if self.binding == Binding::Client {
            let mut script = Vec::new();
            for params in parameter_sets {
                // The separator follows a newline, as the statement may end in a line comment.
                script.extend(self.merge_literals(py, Some(&params?))?);
                script.extend_from_slice(b"\n;");
            }
            return (!script.is_empty())
                .then(|| self.build_script(py, &script))
                .transpose();
        }
        let mut parameter_sets = parameter_sets.map(|params| self.build_params(&params?));
        let first = parameter_sets.next().transpose()?;
        first
            .map(|first| {
                self.build_query(py, first, parameter_sets.collect::<PyResult<_>>()?)
                    .map(Request::Query)
            })
            .transpose()
    }

    fn build_optional_params<'py>(
        &self,
        py: Python<'py>,
        params: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<Params> {
        params
            .or(self.template_values.as_ref().map(|values| values.bind(py)))
            .map_or_else(|| Ok(Params::new()), |params| self.build_params(params))
    }

    fn build_params(&self, values: &Bound<'_, PyAny>) -> PyResult<Params> {
        let mut params = Params::new();
        let dumper = self.context.create_dumper(values.py());
        let allows_any_count = self.binding == Binding::Raw;
        self.template
            .for_each_value(values, allows_any_count, |value| {
                let format = self.template.formats.get(params.len()).copied();
                dumper.write_parameter(value, format.unwrap_or(Format::Auto), &mut params)
            })?;
        Ok(params)
    }

    fn build_query(
        &self,
        py: Python<'_>,
        params: Params,
        more_params: Vec<Params>,
    ) -> PyResult<Query> {
        let Context {
            conversions,
            settings,
            ..
        } = self.context;
        Ok(Query {
            more_params,
            untyped_as_text: true,
            needs_column_tables: false,
            binary_results: self.context.binary_results,
            binary_types: conversions.get().binary_types(settings),
            ..Query::new(self.encode_sql(py)?, params)
        })
    }

    fn encode_sql(&self, py: Python<'_>) -> PyResult<Sql> {
        match self.context.settings.utf8 {
            true => Ok(self.template.numbered_sql.clone()),
            false => self
                .context
                .settings
                .encode_sql(py, self.template.numbered_sql.as_bytes()),
        }
    }

    fn build_script(&self, py: Python<'_>, text: &[u8]) -> PyResult<Request> {
        if self.context.binary_results {
            return Err(errors::NotSupportedError::new_err(
                "client-side cursors do not support binary results",
            ));
        }
        self.context
            .settings
            .encode_sql(py, text)
            .map(Request::Script)
    }
}
