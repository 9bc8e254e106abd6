//! Methods of PDO's classes that rpool overrides for its own handles. For those of any other driver
//! the original handler runs.

use ext_php_rs::types::Zval;
use ext_php_rs::zend::ExecuteData;

use super::constants::ATTR_DRIVER_NAME;
use super::dbh::Dbh;
use super::dbh_methods::DriverHandle;
use super::library::{StartupCell, get_pdo_class};
use super::pgsql_class::{PgsqlMethod, get_handle_class};
use super::stmt::Stmt;
use super::stmt_methods::DriverStatement;
use crate::zend::class::swap_handler;
use crate::zend::{Call, Class, FunctionHandler, run_callback, value};

struct OriginalHandlers {
    get_attribute: FunctionHandler,
    fetch: FunctionHandler,
    fetch_all: FunctionHandler,
    #[cfg(php84)]
    pgsql: Vec<(String, FunctionHandler)>,
}

static ORIGINALS: StartupCell<OriginalHandlers> = StartupCell::new();
static PGSQL_METHODS: StartupCell<&[PgsqlMethod]> = StartupCell::new();

#[cfg_attr(not(php84), expect(unused_variables))]
pub fn install<H: DriverHandle>(
    methods: &'static [PgsqlMethod],
    has_stock_driver: bool,
) -> Option<()> {
    let statement_class = Class::find("PDOStatement")?;
    PGSQL_METHODS.set(methods);
    ORIGINALS.set(OriginalHandlers {
        get_attribute: swap_handler(get_pdo_class(), "getAttribute", get_attribute::<H>)?,
        fetch: swap_handler(statement_class, "fetch", fetch::<H::Statement>)?,
        fetch_all: swap_handler(statement_class, "fetchAll", fetch_all::<H::Statement>)?,
        #[cfg(php84)]
        pgsql: crate::zend::class::list_declared_methods(get_handle_class())
            .into_iter()
            .filter(|_| has_stock_driver)
            .filter_map(|name| {
                let original = swap_handler(get_handle_class(), &name, dispatch_pgsql_method::<H>)?;
                Some((name, original))
            })
            .collect(),
    });
    // A subclass that exists already has its own copy of the method.
    swap_handler(get_handle_class(), "getAttribute", get_attribute::<H>).map(drop)
}

/// PDO outlives a module that `dl()` loaded. A later `install` would take our handlers for its own.
pub fn uninstall() {
    let originals = ORIGINALS.get();
    // By name: PHP may already have freed a `Pdo\Pgsql` that this module declared.
    let restore = |class, method, handler| {
        Class::find(class).and_then(|class| swap_handler(class, method, handler));
    };
    restore("PDO", "getAttribute", originals.get_attribute);
    restore("Pdo\\Pgsql", "getAttribute", originals.get_attribute);
    restore("PDOStatement", "fetch", originals.fetch);
    restore("PDOStatement", "fetchAll", originals.fetch_all);
    #[cfg(php84)]
    for (method, handler) in &originals.pgsql {
        restore("Pdo\\Pgsql", method, *handler);
    }
}

fn is_call_on<H: DriverHandle>(call: &Call<'_>) -> bool {
    call.this()
        .and_then(Dbh::from_object)
        .and_then(Dbh::handle::<H>)
        .is_some()
}

/// Frameworks choose their SQL dialect by the driver's name.
extern "C" fn get_attribute<H: DriverHandle>(frame: &mut ExecuteData, result: &mut Zval) {
    (ORIGINALS.get().get_attribute)(frame, result);
    run_callback((), || {
        let call = Call::new(frame);
        if value::as_bytes(result) == b"rpool"
            && call.raw_arguments().first().map(value::to_int) == Some(ATTR_DRIVER_NAME)
            && is_call_on::<H>(&call)
        {
            *result = value::string("pgsql");
        }
    });
}

extern "C" fn fetch<S: DriverStatement>(frame: &mut ExecuteData, result: &mut Zval) {
    try_fast_path(frame, result, S::fetch_row, ORIGINALS.get().fetch);
}

extern "C" fn fetch_all<S: DriverStatement>(frame: &mut ExecuteData, result: &mut Zval) {
    try_fast_path(frame, result, S::fetch_all_rows, ORIGINALS.get().fetch_all);
}

#[inline]
fn try_fast_path<S: DriverStatement>(
    frame: &mut ExecuteData,
    result: &mut Zval,
    fast_path: impl FnOnce(&S, Stmt<'_>, &[Zval]) -> Option<Zval>,
    original: FunctionHandler,
) {
    let fetched = run_callback(Some(value::null()), || {
        let call = Call::new(frame);
        // SAFETY: this handler is only installed on methods of PDOStatement.
        let stmt = unsafe { Stmt::from_object(call.this()?) };
        let statement = stmt.statement::<S>()?;
        fast_path(&statement, stmt, call.raw_arguments())
    });
    match fetched {
        Some(fetched) => *result = fetched,
        None => original(frame, result),
    }
}

/// The stock methods of `Pdo\Pgsql` would read our driver data as their own, and crash.
#[cfg(php84)]
extern "C" fn dispatch_pgsql_method<H: DriverHandle>(frame: &mut ExecuteData, result: &mut Zval) {
    let handler = run_callback(None, || {
        let call = Call::new(frame);
        let is_named = |name: &str| name.as_bytes() == call.name();
        let handler = if is_call_on::<H>(&call) {
            let mut signatures = PGSQL_METHODS.get().iter().map(|method| &method.signature);
            signatures
                .find(|method| is_named(method.name))
                .map(|method| method.handler)
        } else {
            let mut originals = ORIGINALS.get().pgsql.iter();
            originals
                .find(|(name, _)| is_named(name))
                .map(|&(_, handler)| handler)
        };
        if handler.is_none() {
            let name = String::from_utf8_lossy(call.name());
            crate::zend::throw_error(&format!("rpool does not support Pdo\\Pgsql::{name}()"));
        }
        handler
    });
    if let Some(handler) = handler {
        handler(frame, result);
    }
}
