//! The columns of a result: `cursor.description`, and rows keyed by their names.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyIterator, PySequence, PyString, PyTuple};

use rpool_core::types::oid;

use crate::values::conversions::Conversions;

/// One item of `cursor.description`: a sequence of seven values, which also have names.
#[pyclass(frozen, sequence, module = "rpool")]
pub struct Column {
    #[pyo3(get)]
    name: Py<PyString>,
    #[pyo3(get)]
    type_code: u32,
    size: i16,
    modifier: Option<i32>,
    /// The name of a registered type that is not built in.
    type_name: Option<String>,
}

/// The size of the varlena header, which a length modifier includes.
const VARLENA_HEADER_SIZE: i32 = 4;
const FIRST_USER_OID: u32 = 16384;

impl Column {
    pub fn new(
        name: Bound<'_, PyString>,
        column: &rpool_core::Column,
        conversions: Option<&Conversions>,
    ) -> PyResult<Self> {
        let oid = column.type_oid;
        let type_name = match conversions {
            Some(conversions) if oid >= FIRST_USER_OID => {
                conversions.find_sql_name(name.py(), oid)?
            }
            _ => None,
        };
        let modifier = (column.type_modifier >= 0).then_some(column.type_modifier);
        Ok(Self::from_fields(
            name.unbind(),
            oid,
            column.type_size,
            modifier,
            type_name,
        ))
    }

    /// The type that the modifier applies to: for an array, its element type.
    fn get_modifier_type(&self) -> u32 {
        oid::find_element_type(self.type_code).map_or(self.type_code, |element| element.oid)
    }

    fn to_tuple<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        let (name, code) = (&self.name, self.type_code);
        (
            name,
            code,
            self.display_size(),
            self.internal_size(),
            self.precision(),
            self.scale(),
            self.null_ok(),
        )
            .into_pyobject(py)
    }
}

#[pymethods]
impl Column {
    /// For unpickling.
    #[new]
    fn from_fields(
        name: Py<PyString>,
        type_code: u32,
        size: i16,
        modifier: Option<i32>,
        type_name: Option<String>,
    ) -> Self {
        Self {
            name,
            type_code,
            size,
            modifier,
            type_name,
        }
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        let fields = (
            &self.name,
            self.type_code,
            self.size,
            self.modifier,
            &self.type_name,
        );
        (py.get_type::<Self>(), fields).into_pyobject(py)
    }

    #[getter]
    fn display_size(&self) -> Option<i32> {
        match self.get_modifier_type() {
            oid::BPCHAR | oid::VARCHAR => Some(self.modifier? - VARLENA_HEADER_SIZE),
            oid::BIT | oid::VARBIT => self.modifier,
            _ => None,
        }
    }

    #[getter]
    fn internal_size(&self) -> Option<i16> {
        (self.size >= 0).then_some(self.size)
    }

    #[getter]
    fn precision(&self) -> Option<i32> {
        let modifier = self.modifier?;
        match self.get_modifier_type() {
            oid::NUMERIC => Some((modifier - VARLENA_HEADER_SIZE) >> 16),
            oid::TIME | oid::TIMETZ | oid::TIMESTAMP | oid::TIMESTAMPTZ | oid::INTERVAL => {
                Some(modifier & 0xffff).filter(|&digits| digits != 0xffff)
            }
            _ => None,
        }
    }

    #[getter]
    fn scale(&self) -> Option<i32> {
        // The scale is a signed 11-bit field.
        let scale = (self.modifier? - VARLENA_HEADER_SIZE) << 21 >> 21;
        (self.get_modifier_type() == oid::NUMERIC).then_some(scale)
    }

    #[getter]
    fn null_ok(&self) -> Option<bool> {
        None
    }

    #[getter]
    fn type_display(&self) -> String {
        let Some(builtin) = oid::find_builtin(self.get_modifier_type()) else {
            return self
                .type_name
                .clone()
                .unwrap_or_else(|| self.type_code.to_string());
        };
        let modifier = match (self.display_size().or(self.precision()), self.scale()) {
            (Some(precision), Some(scale)) => format!("({precision},{scale})"),
            (Some(size), None) => format!("({size})"),
            (None, _) => String::new(),
        };
        let brackets = if builtin.oid == self.type_code {
            ""
        } else {
            "[]"
        };
        format!("{}{modifier}{brackets}", builtin.name)
    }

    fn count(&self, value: &Bound<'_, PyAny>) -> PyResult<usize> {
        self.to_tuple(value.py())?.as_sequence().count(value)
    }

    fn index(&self, value: &Bound<'_, PyAny>) -> PyResult<usize> {
        self.to_tuple(value.py())?.index(value)
    }

    fn __len__(&self) -> usize {
        7
    }

    fn __getitem__<'py>(&self, index: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        self.to_tuple(index.py())?.as_any().get_item(index)
    }

    fn __iter__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyIterator>> {
        self.to_tuple(py)?.try_iter()
    }

    fn __eq__(&self, other: &Bound<'_, PyAny>) -> PyResult<bool> {
        self.to_tuple(other.py())?.eq(match other.cast::<Self>() {
            Ok(column) => column.get().to_tuple(other.py())?.into_any(),
            Err(_) => other.clone(),
        })
    }

    fn __hash__(&self, py: Python<'_>) -> PyResult<isize> {
        self.to_tuple(py)?.hash()
    }

    fn __repr__(&self, py: Python<'_>) -> PyResult<String> {
        let name = self.name.bind(py).repr()?;
        Ok(format!(
            "<Column {name}, type: {} (oid: {})>",
            self.type_display(),
            self.type_code
        ))
    }
}

/// Converts each row to a `dict`.
#[pyclass(frozen, module = "rpool._rpool")]
pub struct DictMaker {
    /// Has every key. Copying it is faster than inserting the keys for each row.
    template: Py<PyDict>,
    names: Vec<Py<PyString>>,
}

#[pymethods]
impl DictMaker {
    #[new]
    fn new(py: Python<'_>, names: Vec<Py<PyString>>) -> PyResult<Self> {
        let template = PyDict::new(py);
        for name in &names {
            template.set_item(name, py.None())?;
        }
        Ok(Self {
            template: template.unbind(),
            names,
        })
    }

    #[pyo3(signature = (values, /))]
    fn __call__<'py>(&self, values: &Bound<'py, PySequence>) -> PyResult<Bound<'py, PyDict>> {
        self.make_dict(&values.to_tuple()?)
    }
}

impl DictMaker {
    pub fn make_dict<'py>(&self, values: &Bound<'py, PyTuple>) -> PyResult<Bound<'py, PyDict>> {
        let row = self.template.bind(values.py()).copy()?;
        for (name, value) in self.names.iter().zip(values.as_slice()) {
            row.set_item(name, value)?;
        }
        Ok(row)
    }
}
