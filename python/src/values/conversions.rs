//! Selects the conversion for a Python class or a PostgreSQL type. User conversions take
//! precedence.

use std::sync::LazyLock;

use foldhash::HashMap;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyDict, PyFloat, PyInt, PyString, PyType};
use pyo3::{PyTraverseError, PyVisit, intern};
use rpool_core::BoundedCache;
use rpool_core::types::TypeCatalog;
use rpool_core::types::oid::{self, Scalar, TypeKind};

use super::kind::ValueKind;
use super::settings::Settings;
use super::{Format, HSTORE_PSEUDO_OID};
use crate::errors::ProgrammingError;
use crate::mutex::StateMutex;

const MAX_CLASSES: usize = 1024;

/// The process's `dumps` and `loads`. Unlike a registration, they apply to existing connections.
static DEFAULT_JSON_FUNCTIONS: StateMutex<[Option<Py<PyAny>>; 2]> = StateMutex::new([None, None]);

/// A value already in PostgreSQL's text format, and the OID of its type.
#[pyclass(frozen, module = "rpool._rpool")]
pub struct Typed {
    pub text: Vec<u8>,
    #[pyo3(get)]
    pub oid: u32,
    /// The type's name as SQL, for literals of a type that is not built in.
    pub cast: Option<String>,
}

#[pymethods]
impl Typed {
    #[new]
    #[pyo3(signature = (text, oid = 0, cast = None))]
    fn new(text: &Bound<'_, PyAny>, oid: u32, cast: Option<String>) -> PyResult<Self> {
        let text = match text.cast::<PyString>() {
            Ok(text) => text.to_str()?.into(),
            Err(_) => to_bytes(text)?.as_bytes().into(),
        };
        Ok(Self { text, oid, cast })
    }
}

/// The content of `bytes`, or a copy of any other buffer's.
pub fn to_bytes<'py>(buffer: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyBytes>> {
    if let Ok(bytes) = buffer.cast::<PyBytes>() {
        return Ok(bytes.clone());
    }
    let view = pyo3::types::PyMemoryView::from(buffer)?;
    Ok(view
        .call_method0(intern!(buffer.py(), "tobytes"))?
        .cast_into()?)
}

/// How the values of one class are serialized in one format.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Method {
    Builtin,
    Converter,
    Dumper,
}

/// `_class` keeps the class's address, the cache key, in use.
struct DumpRule {
    _class: Py<PyType>,
    /// Indexed by `Format`.
    methods: [Method; 3],
    converter: Option<Py<PyAny>>,
    kind: Option<ValueKind>,
}

/// An immutable snapshot of an `AdaptersMap`. It holds only what the user registered, apart from
/// `types`.
#[pyclass(frozen, module = "rpool._rpool")]
pub struct Conversions {
    /// From an OID or a type's name to a loader class or a function: for text, and for binary.
    #[pyo3(get)]
    loaders: [Py<PyDict>; 2],
    /// From a class or its dotted name to a dumper class. Indexed by `Format`.
    #[pyo3(get)]
    dumpers: [Py<PyDict>; 3],
    /// From an OID to a dumper class: for text, and for binary.
    #[pyo3(get)]
    oid_dumpers: [Py<PyDict>; 2],
    /// From a class or its dotted name to a function that returns a value that rpool can serialize.
    #[pyo3(get)]
    converters: Py<PyDict>,
    /// The content of the `TypesRegistry`.
    #[pyo3(get)]
    types: Py<PyDict>,
    /// `dumps` and `loads`.
    #[pyo3(get)]
    json_functions: [Option<Py<PyAny>>; 2],
    /// The classes for ranges and multiranges, instead of rpool's.
    #[pyo3(get)]
    pub range_classes: Option<(Py<PyAny>, Py<PyAny>)>,
    overrides_primitives: bool,
    rules: StateMutex<BoundedCache<usize, DumpRule>>,
    /// The types to request in binary format: in a UTC session, and in any other.
    binary: [&'static [u32]; 2],
}

#[pymethods]
impl Conversions {
    #[new]
    fn new(
        loaders: [Py<PyDict>; 2],
        dumpers: [Py<PyDict>; 3],
        oid_dumpers: [Py<PyDict>; 2],
        converters: Bound<'_, PyDict>,
        types: Py<PyDict>,
        json_functions: [Option<Py<PyAny>>; 2],
        range_classes: Option<(Py<PyAny>, Py<PyAny>)>,
    ) -> PyResult<Self> {
        let py = converters.py();
        // Text loaders must receive text. Floats are text too, as `extra_float_digits` applies only
        // to text.
        let mut binary = Vec::new();
        for oid in [
            oid::INT2,
            oid::INT4,
            oid::INT8,
            oid::BYTEA,
            oid::UUID,
            oid::DATE,
            oid::TIMESTAMP,
            oid::TIMESTAMPTZ,
        ] {
            if !loaders[0].bind(py).contains(oid)? {
                binary.push(oid);
            }
        }
        let utc_oids = intern_oids(binary);
        // In other time zones, the last hours of 9999 can be outside Python's range in UTC.
        let non_utc_oids = utc_oids
            .strip_suffix(&[oid::TIMESTAMPTZ])
            .unwrap_or(utc_oids);
        let mut keys = converters
            .iter()
            .chain(dumpers[Format::Auto as usize].bind(py));
        Ok(Self {
            overrides_primitives: keys.any(|(key, _)| may_be_primitive_class(&key)),
            loaders,
            dumpers,
            oid_dumpers,
            converters: converters.unbind(),
            types,
            json_functions,
            range_classes,
            rules: StateMutex::new(BoundedCache::new(MAX_CLASSES)),
            binary: [utc_oids, non_utc_oids],
        })
    }

    #[staticmethod]
    fn set_default_json_function(is_loads: bool, function: Option<Py<PyAny>>) {
        DEFAULT_JSON_FUNCTIONS.set(|functions| &mut functions[usize::from(is_loads)], function);
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        let tables = self
            .loaders
            .iter()
            .chain(&self.dumpers)
            .chain(&self.oid_dumpers);
        tables
            .chain([&self.converters, &self.types])
            .try_for_each(|table| visit.call(table))?;
        self.json_functions
            .iter()
            .try_for_each(|function| visit.call(function))
    }
}

/// There are at most 256 such lists, so each is leaked once.
fn intern_oids(types: Vec<u32>) -> &'static [u32] {
    static LISTS: LazyLock<StateMutex<HashMap<Vec<u32>, &'static [u32]>>> =
        LazyLock::new(StateMutex::default);
    LISTS.with(|lists| {
        *lists
            .entry(types)
            .or_insert_with_key(|types| types.clone().leak())
    })
}

impl Conversions {
    pub fn binary_types(&self, settings: &Settings) -> &'static [u32] {
        self.binary[usize::from(!(settings.utc && settings.iso_dates))]
    }

    pub fn find_json_dumps<'py>(&self, py: Python<'py>) -> Option<Bound<'py, PyAny>> {
        self.find_json_function(py, 0)
    }

    pub fn find_json_loads<'py>(&self, py: Python<'py>) -> Option<Bound<'py, PyAny>> {
        self.find_json_function(py, 1)
    }

    fn find_json_function<'py>(&self, py: Python<'py>, index: usize) -> Option<Bound<'py, PyAny>> {
        let find =
            |functions: &[Option<Py<PyAny>>; 2]| Some(functions[index].as_ref()?.bind(py).clone());
        find(&self.json_functions)
            .or_else(|| DEFAULT_JSON_FUNCTIONS.with(|functions| find(functions)))
    }

    #[inline]
    pub fn has_loaders(&self, py: Python<'_>, binary: bool) -> bool {
        !self.loaders[usize::from(binary)].bind(py).is_empty()
    }

    /// The user's loader class or function for a type.
    pub fn find_loader<'py>(
        &self,
        py: Python<'py>,
        oid: u32,
        name: &str,
        binary: bool,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        let loaders = self.loaders[usize::from(binary)].bind(py);

        match loaders.get_item(oid)? {
            None if oid::find_builtin(oid).is_none() => loaders.get_item(name),
            found => Ok(found),
        }
    }

    pub fn has_oid_dumper(&self, py: Python<'_>, oid: u32, binary: bool) -> PyResult<bool> {
        let dumpers = self.oid_dumpers[usize::from(binary)].bind(py);
        Ok(!dumpers.is_empty() && dumpers.contains(oid)?)
    }

    /// The kind of a type: from `catalog`, or else from its registered `TypeInfo`.
    pub fn find_type_kind(
        &self,
        py: Python<'_>,
        oid: u32,
        catalog: &TypeCatalog,
    ) -> PyResult<Option<TypeKind>> {
        if let Some((_, kind)) = catalog.get(oid) {
            return Ok(Some(kind));
        }
        if oid == HSTORE_PSEUDO_OID {
            return Ok(Some(TypeKind::Scalar(Scalar::Hstore)));
        }
        let Some(info) = self.types.bind(py).get_item(oid)? else {
            return Ok(None);
        };
        let element = info.getattr(intern!(py, "oid"))?.extract()?;
        Ok(Some(if element != oid {
            TypeKind::Array {
                element,
                delimiter: get_delimiter(&info)?,
            }
        } else if let Some(subtype) = info.getattr_opt(intern!(py, "subtype_oid"))? {
            match info.hasattr(intern!(py, "range_oid"))? {
                true => TypeKind::Multirange(subtype.extract()?),
                false => TypeKind::Range(subtype.extract()?),
            }
        } else if info.getattr(intern!(py, "name"))?.eq("hstore")? {
            TypeKind::Scalar(Scalar::Hstore)
        } else {
            TypeKind::Scalar(Scalar::Text)
        }))
    }

    /// The OID and delimiter of the array of `element`. The OID is `UNTYPED` if it is not known.
    pub fn find_array_type(&self, py: Python<'_>, element: u32) -> PyResult<(u32, u8)> {
        if let Some(builtin) = oid::find_builtin(element) {
            return Ok((builtin.array, if element == oid::BOX { b';' } else { b',' }));
        }
        match self.types.bind(py).get_item(element)? {
            Some(info) => Ok((
                info.getattr(intern!(py, "array_oid"))?.extract()?,
                get_delimiter(&info)?,
            )),
            None => Ok((oid::UNTYPED, b',')),
        }
    }

    /// The range or multirange type with bounds of type `subtype`, or `UNTYPED`.
    pub fn find_range_type(
        &self,
        py: Python<'_>,
        subtype: u32,
        is_multirange: bool,
    ) -> PyResult<u32> {
        let key = (if is_multirange { "multirange" } else { "range" }, subtype);
        let info = self.types.bind(py).get_item(key)?;
        let builtin = match is_multirange {
            true => oid::find_multirange_type(subtype),
            false => oid::find_range_type(subtype),
        };
        match info {
            Some(info) => info.getattr(intern!(py, "oid"))?.extract(),
            None => Ok(builtin.map_or(oid::UNTYPED, |builtin| builtin.oid)),
        }
    }

    /// The name of a built-in or registered type, as written in a cast.
    pub fn find_sql_name(&self, py: Python<'_>, oid: u32) -> PyResult<Option<String>> {
        if let Some(name) = oid::get_sql_name(oid) {
            return Ok(Some(name));
        }
        let Some(info) = self.types.bind(py).get_item(oid)? else {
            return Ok(None);
        };
        let name: String = info.getattr(intern!(py, "regtype"))?.extract()?;
        let is_array = info.getattr(intern!(py, "oid"))?.ne(oid)?;
        Ok(Some(if is_array { name + "[]" } else { name }))
    }

    /// Applies the user's converter for `value`, if any, and returns the result and its kind.
    #[inline]
    pub fn classify<'py>(
        &self,
        value: &Bound<'py, PyAny>,
        format: Format,
    ) -> PyResult<(Bound<'py, PyAny>, ValueKind)> {
        match get_primitive_kind(value) {
            Some(kind) if !self.overrides_primitives => Ok((value.clone(), kind)),
            _ => self.classify_by_rule(value, format),
        }
    }

    fn classify_by_rule<'py>(
        &self,
        value: &Bound<'py, PyAny>,
        format: Format,
    ) -> PyResult<(Bound<'py, PyAny>, ValueKind)> {
        let (converter, kind) =
            self.with_rule(value, |rule| match rule.methods[format as usize] {
                Method::Builtin => (None, rule.kind),
                Method::Dumper => (None, Some(ValueKind::Custom)),
                Method::Converter => (
                    rule.converter.as_ref().map(|f| f.clone_ref(value.py())),
                    None,
                ),
            })?;
        let (value, kind) = match converter {
            None => (value.clone(), kind),
            Some(converter) => {
                let converted = converter.bind(value.py()).call1((value,))?;
                let kind = self.find_builtin_kind(&converted)?;
                (converted, kind)
            }
        };
        match kind {
            Some(kind) => Ok((value, kind)),
            None => Err(ProgrammingError::new_err(format!(
                "cannot adapt type '{}' using placeholder '%{}': register a dumper or a converter for it",
                value.get_type().name()?,
                format.to_letter()
            ))),
        }
    }

    /// The kind of `value` without the user's conversions.
    pub fn find_builtin_kind(&self, value: &Bound<'_, PyAny>) -> PyResult<Option<ValueKind>> {
        match get_primitive_kind(value) {
            None => self.with_rule(value, |rule| rule.kind),
            kind => Ok(kind),
        }
    }

    /// The result of the user's converter for `value`, if its class has one.
    pub fn convert<'py>(&self, value: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyAny>>> {
        let py = value.py();
        let converter = self.with_rule(value, |rule| {
            rule.converter.as_ref().map(|f| f.clone_ref(py))
        })?;
        converter
            .map(|converter| converter.bind(py).call1((value,)))
            .transpose()
    }

    fn with_rule<R>(&self, value: &Bound<'_, PyAny>, read: impl Fn(&DumpRule) -> R) -> PyResult<R> {
        let address = value.get_type_ptr().addr();
        if let Some(found) = self.rules.with(|rules| rules.get(&address).map(&read)) {
            return Ok(found);
        }
        let rule = self.find_rule(&value.get_type())?;
        let found = read(&rule);
        let _evicted = self.rules.with(|rules| rules.insert(address, rule, 1));
        Ok(found)
    }

    /// The nearest base class with a dumper, a converter or a built-in kind decides.
    fn find_rule(&self, class: &Bound<'_, PyType>) -> PyResult<DumpRule> {
        let mut rule = DumpRule {
            _class: class.clone().unbind(),
            methods: [Method::Builtin; 3],
            converter: None,
            kind: None,
        };
        for base in class.mro() {
            let base = base.cast_into::<PyType>()?;
            let name = format!("{}.{}", base.module()?, base.qualname()?);
            let find = |table: &Py<PyDict>| -> PyResult<_> {
                let table = table.bind(class.py());
                Ok(table.get_item(&base)?.or(table.get_item(&name)?))
            };
            if rule.converter.is_none() {
                rule.converter = find(&self.converters)?.map(Bound::unbind);
            }
            for (method, dumpers) in rule.methods.iter_mut().zip(&self.dumpers) {
                *method = match *method {
                    Method::Builtin if find(dumpers)?.is_some() => Method::Dumper,
                    Method::Builtin if rule.converter.is_some() => Method::Converter,
                    method => method,
                };
            }
            rule.kind = ValueKind::from_class_name(&name);
            if rule.kind.is_some() {
                break;
            }
        }
        Ok(rule)
    }
}

fn get_delimiter(info: &Bound<'_, PyAny>) -> PyResult<u8> {
    let delimiter = info.getattr(intern!(info.py(), "delimiter"))?;
    Ok(delimiter.extract::<&str>()?.bytes().next().unwrap_or(b','))
}

/// Whether a registration under `key`, a class or a dotted name, can affect `get_primitive_kind`.
fn may_be_primitive_class(key: &Bound<'_, PyAny>) -> bool {
    let py = key.py();
    if let Ok(name) = key.extract::<&str>() {
        return name.starts_with("builtins.");
    }
    let classes = [
        py.get_type::<PyInt>(),
        py.get_type::<PyString>(),
        py.get_type::<PyFloat>(),
        py.get_type::<PyBool>(),
        py.None().bind(py).get_type(),
    ];
    classes.iter().any(|class| key.is(class))
}

#[inline]
fn get_primitive_kind(value: &Bound<'_, PyAny>) -> Option<ValueKind> {
    Some(if value.is_exact_instance_of::<PyInt>() {
        ValueKind::Int(oid::UNTYPED)
    } else if value.is_exact_instance_of::<PyString>() {
        ValueKind::Str
    } else if value.is_none() {
        ValueKind::Null
    } else if value.is_exact_instance_of::<PyFloat>() {
        ValueKind::Float(oid::FLOAT8)
    } else if value.is_exact_instance_of::<PyBool>() {
        ValueKind::Bool
    } else {
        return None;
    })
}
