//! Selects a type's decoder.

use super::*;

impl<'py> Loader<'_, 'py> {
    pub fn build_decoders(
        &self,
        columns: &[Column],
        catalog: &TypeCatalog,
    ) -> PyResult<Vec<Decoder>> {
        let build = |column: &Column| {
            let (oid, scope) = (column.type_oid, DecoderScope::new(catalog, column.binary));
            // A binary loader does not apply where rpool, and not the user, selected the format.
            match column.binary
                && !self.context.binary_results
                && self.conversions.binary_types(self.settings).contains(&oid)
            {
                true => self.build_builtin_decoder(oid, scope),
                false => self.build_decoder(oid, scope),
            }
        };
        columns.iter().map(build).collect()
    }

    /// Whether values of type `oid` reach an instance of a user's loader class, or may reach one.
    pub fn may_use_loader_class(&self, oid: u32, scope: DecoderScope<'_>) -> PyResult<bool> {
        if !self.conversions.has_loaders(self.py, scope.binary) {
            return Ok(false);
        }
        let (name, kind) = scope.catalog.get(oid).unzip();
        if let Some(loader) = self.find_user_loader(oid, name.unwrap_or_default(), scope)? {
            return Ok(matches!(LoaderEntry::parse(&loader)?, LoaderEntry::Class));
        }
        match kind {
            Some(TypeKind::Scalar(scalar)) => Ok(scalar == Scalar::Record),
            Some(
                TypeKind::Array { element: inner, .. }
                | TypeKind::Domain(inner)
                | TypeKind::Range(inner)
                | TypeKind::Multirange(inner),
            ) => self.may_use_loader_class(inner, scope),
            None => Ok(true),
        }
    }

    pub fn build_decoder(&self, oid: u32, scope: DecoderScope<'_>) -> PyResult<Decoder> {
        if !self.conversions.has_loaders(self.py, scope.binary) {
            return self.build_builtin_decoder(oid, scope);
        }
        let name = scope.catalog.get(oid).map_or("", |(name, _)| name);
        self.build_named_decoder(oid, name, scope)
    }

    /// A loader for OID 0 applies to every type that rpool would leave as `str` or `bytes` for lack of one.
    pub(super) fn find_user_loader(
        &self,
        oid: u32,
        name: &str,
        scope: DecoderScope<'_>,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        let find = |oid| {
            self.conversions
                .find_loader(self.py, oid, name, scope.binary)
        };
        if let Some(loader) = find(oid)? {
            return Ok(Some(loader));
        }
        match self
            .conversions
            .find_type_kind(self.py, oid, scope.catalog)?
        {
            None | Some(TypeKind::Scalar(Scalar::Text)) if !oid::is_string_type(oid) => {
                find(oid::UNTYPED)
            }
            _ => Ok(None),
        }
    }

    /// A loader may have been registered under `name` instead of `oid`.
    pub fn build_named_decoder(
        &self,
        oid: u32,
        name: &str,
        scope: DecoderScope<'_>,
    ) -> PyResult<Decoder> {
        let py = self.py;
        let Some(loader) = self.find_user_loader(oid, name, scope)? else {
            return self.build_builtin_decoder(oid, scope);
        };
        match LoaderEntry::parse(&loader)? {
            LoaderEntry::Function => Ok(Decoder::Function(loader.unbind())),
            LoaderEntry::Builtin(oid) => self.build_builtin_decoder(oid, scope),
            LoaderEntry::Class => {
                let transformer = self.context.get_transformer(py)?;
                let instance =
                    transformer.call_method1(intern!(py, "_instantiate_loader"), (loader, oid))?;
                let load = instance.getattr(intern!(py, "load"))?.unbind();
                Ok(match scope.binary {
                    true => Decoder::Binary(BinaryDecoder::Loader(load)),
                    false => Decoder::Loader(load),
                })
            }
        }
    }

    /// The user's loaders apply only to the type's elements.
    pub fn build_builtin_decoder(
        &self,
        oid: u32,
        mut scope: DecoderScope<'_>,
    ) -> PyResult<Decoder> {
        scope.depth += 1;
        if scope.depth > MAX_TYPE_DEPTH {
            return Err(DataError::new_err(format!(
                "the type with OID {oid} is nested more than {MAX_TYPE_DEPTH} deep"
            )));
        }
        let kind = self
            .conversions
            .find_type_kind(self.py, oid, scope.catalog)?;
        let inner = |oid| self.build_decoder(oid, scope).map(Box::new);
        Ok(match kind.unwrap_or(TypeKind::Scalar(Scalar::Text)) {
            TypeKind::Domain(base) => *inner(base)?,
            kind if scope.binary => Decoder::Binary(self.build_binary_decoder(oid, kind, scope)?),
            TypeKind::Scalar(Scalar::Record) => Decoder::Record(inner(oid::TEXT)?),
            TypeKind::Scalar(scalar) => Decoder::Text(scalar),
            TypeKind::Array { element, delimiter } => Decoder::Array(inner(element)?, delimiter),
            TypeKind::Range(bound) => Decoder::Range(inner(bound)?),
            TypeKind::Multirange(bound) => Decoder::Multirange(inner(bound)?),
        })
    }

    /// A decoder of a composite type with fields of the types `oids`, which returns tuples.
    pub fn build_composite_decoder(
        &self,
        oids: &[u32],
        scope: DecoderScope<'_>,
    ) -> PyResult<Decoder> {
        let fields = oids
            .iter()
            .map(|&oid| self.build_decoder(oid, scope))
            .collect::<PyResult<_>>()?;
        Ok(match scope.binary {
            true => Decoder::Binary(BinaryDecoder::Composite(fields)),
            false => Decoder::Composite(fields),
        })
    }
}
