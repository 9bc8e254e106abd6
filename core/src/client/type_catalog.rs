//! Loads a connection's [`TypeCatalog`] from the server, and caches it across borrows.

use std::sync::Mutex;

use crate::bounded_cache::BoundedCache;
use crate::client::{Connection, Event};
use crate::io::fork::PerProcess;
use crate::io::lock;
use crate::io::wait::Step;
use crate::postgres::diagnostic::Diagnostic;
use crate::postgres::error::Result;
use crate::postgres::protocol::Params;
use crate::postgres::request::{Query, Request};
use crate::postgres::sql::Sql;
use crate::postgres::types::catalog::{self, TypeCatalog};

/// The limit over all catalogs. A closed connection's catalog is removed only by eviction.
const MAX_CACHED_TYPES: usize = 100_000;
/// The weight of an empty catalog, in types.
const CATALOG_OVERHEAD: usize = 20;

/// One catalog for each physical connection, as another cluster can start at the same address.
struct CatalogCache(Mutex<BoundedCache<u64, TypeCatalog>>);

impl Default for CatalogCache {
    fn default() -> Self {
        Self(Mutex::new(BoundedCache::new(MAX_CACHED_TYPES)))
    }
}

static CATALOGS: PerProcess<CatalogCache> = PerProcess::new();

impl Connection {
    /// The types that have been loaded through this physical connection.
    pub fn get_type_catalog(&self) -> TypeCatalog {
        let catalogs = lock(&CATALOGS.get().0);
        catalogs
            .get(&self.physical_id())
            .cloned()
            .unwrap_or_default()
    }

    fn store_type_catalog(&self, catalog: &TypeCatalog) {
        let weight = catalog.count_loaded_types() + CATALOG_OVERHEAD;
        let _evicted = lock(&CATALOGS.get().0).insert(self.physical_id(), catalog.clone(), weight);
    }

    fn send_catalog_query(&mut self, sql: &str) -> Result<()> {
        let sql = Sql::new(sql.as_bytes())?;
        // Any other request would commit the implicit transaction of an open pipeline.
        self.send(match self.with_session(|session| session.is_unsynced()) {
            true => Request::Query(Query::pipeline(
                vec![Query::new(sql, Params::new())],
                false,
            )?),
            false => Request::Script(sql),
        })
    }
}

/// A catalog query in flight. It is started on a connection that is not busy.
pub struct TypeLoader {
    catalog: TypeCatalog,
    phase: Phase,
}

enum Phase {
    /// Holds the server's catalog version once its row has arrived.
    ReadingVersion(Vec<u8>),
    ReadingTypes,
}

impl TypeLoader {
    /// Adds the types in `oids` to `catalog`.
    pub fn start_lookup(
        connection: &mut Connection,
        catalog: TypeCatalog,
        oids: &[u32],
    ) -> Result<Self> {
        let sql = catalog::build_lookup_query(connection.server_version(), oids);
        connection.send_catalog_query(&sql)?;
        Ok(Self {
            catalog,
            phase: Phase::ReadingTypes,
        })
    }

    /// Loads all types, unless the cached catalog has them and none has changed on the server.
    ///
    /// This is for a streamed result, during which no lookup can be sent.
    pub fn start_refresh(connection: &mut Connection) -> Result<Self> {
        connection.send_catalog_query(catalog::VERSION_QUERY)?;
        Ok(Self {
            catalog: connection.get_type_catalog(),
            phase: Phase::ReadingVersion(Vec::new()),
        })
    }

    /// Advances without blocking, and returns the updated catalog.
    pub fn step(
        &mut self,
        connection: &mut Connection,
        notices: &mut Vec<Diagnostic>,
    ) -> Result<Step<TypeCatalog>> {
        loop {
            match (connection.next_event()?, &mut self.phase) {
                (Event::Wait(interest), _) => return Ok(Step::Wait(interest)),
                (Event::Notice(notice), _) => notices.push(notice),
                (Event::Rows(rows), Phase::ReadingVersion(version)) => {
                    for row in rows.iter() {
                        version.extend(row.fields().flatten().flatten());
                    }
                }
                (Event::Rows(rows), Phase::ReadingTypes) => {
                    for row in rows.iter() {
                        self.catalog.add_type_row(&row);
                    }
                }
                (Event::Done, Phase::ReadingVersion(version)) => {
                    if self.catalog.has_version(version) {
                        break;
                    }
                    self.catalog = TypeCatalog::with_version(version);
                    self.phase = Phase::ReadingTypes;
                    let sql = catalog::build_all_types_query(connection.server_version());
                    connection.send_catalog_query(&sql)?;
                }
                (Event::Done, Phase::ReadingTypes) => {
                    connection.store_type_catalog(&self.catalog);
                    break;
                }
                _ => {}
            }
        }
        Ok(Step::Done(std::mem::take(&mut self.catalog)))
    }
}
