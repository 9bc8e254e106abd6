//! The native half of `AdaptersMap`, and its inheritance from pool to connection to cursor.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use pyo3::{PyTraverseError, PyVisit, intern};

use super::conversions::Conversions;
use crate::mutex::StateMutex;

/// Holds the current snapshot of an `AdaptersMap`. Each registration replaces it.
#[pyclass(frozen, subclass, module = "rpool._rpool")]
pub struct BaseAdaptersMap {
    conversions: StateMutex<Option<Py<Conversions>>>,
}

#[pymethods]
impl BaseAdaptersMap {
    #[new]
    #[pyo3(signature = (*_args, **_kwargs))]
    fn new(_args: &Bound<'_, PyTuple>, _kwargs: Option<&Bound<'_, PyDict>>) -> Self {
        Self {
            conversions: StateMutex::default(),
        }
    }

    #[getter(_conversions)]
    fn get_conversions(&self, py: Python<'_>) -> Option<Py<Conversions>> {
        self.conversions
            .with(|current| current.as_ref().map(|current| current.clone_ref(py)))
    }

    #[setter(_conversions)]
    fn set_conversions(&self, value: Py<Conversions>) {
        self.conversions.set(|current| current, Some(value));
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.conversions.traverse(|current| visit.call(current))
    }

    fn __clear__(&self) {
        self.conversions.set(|current| current, None);
    }
}

/// An `AdaptersMap` that is shared with its parent, and copied at first access.
pub struct InheritedAdapters {
    adapters: Py<PyAny>,
    is_owned: bool,
    /// The parent's conversions when this was inherited. Without it, the parent's current ones apply.
    snapshot: Option<Py<Conversions>>,
}

impl InheritedAdapters {
    pub fn new(adapters: Py<PyAny>) -> Self {
        Self {
            adapters,
            is_owned: false,
            snapshot: None,
        }
    }

    /// The adapters of a child, which later registrations on `self` do not affect.
    pub fn inherit(&self, py: Python<'_>) -> Self {
        Self {
            snapshot: self.find_conversions(py),
            ..Self::new(self.adapters.clone_ref(py))
        }
    }

    /// Runs no Python code.
    fn find_conversions(&self, py: Python<'_>) -> Option<Py<Conversions>> {
        match &self.snapshot {
            Some(snapshot) => Some(snapshot.clone_ref(py)),
            None => self
                .adapters
                .cast_bound::<BaseAdaptersMap>(py)
                .ok()?
                .get()
                .get_conversions(py),
        }
    }

    pub fn get_conversions(&self, py: Python<'_>) -> PyResult<Py<Conversions>> {
        self.find_conversions(py)
            .ok_or_else(|| PyTypeError::new_err("adapters must be an rpool.adapt.AdaptersMap"))
    }

    pub fn get_map(&self, py: Python<'_>) -> Py<PyAny> {
        self.adapters.clone_ref(py)
    }

    pub fn clone_ref(&self, py: Python<'_>) -> Self {
        Self {
            adapters: self.adapters.clone_ref(py),
            is_owned: self.is_owned,
            snapshot: self
                .snapshot
                .as_ref()
                .map(|snapshot| snapshot.clone_ref(py)),
        }
    }

    pub fn into_owned(self, py: Python<'_>) -> PyResult<Self> {
        if self.is_owned {
            return Ok(self);
        }
        let adapters = self.adapters.call_method0(py, intern!(py, "copy"))?;
        let conversions = self.get_conversions(py)?;
        adapters
            .cast_bound::<BaseAdaptersMap>(py)?
            .get()
            .set_conversions(conversions);
        Ok(Self {
            is_owned: true,
            ..Self::new(adapters)
        })
    }

    pub fn traverse(&self, visit: &PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.adapters)?;
        visit.call(&self.snapshot)
    }
}
