//! The extension's life cycle. Nothing here connects or starts a thread.

use std::ffi::{CStr, c_int};
use std::ptr;

use ext_php_rs::builders::ModuleBuilder;
use ext_php_rs::zend::{ModuleEntry, StaticModuleEntry};
use ext_php_rs::{info_table_end, info_table_row, info_table_start};

use crate::driver::handle::Handle;
use crate::driver::{active_handles, log, settings};
use crate::zend::{self, sys};
use crate::{api, pdo, pgsql};

const SUCCESS: c_int = sys::ZEND_RESULT_CODE_SUCCESS;
const FAILURE: c_int = sys::ZEND_RESULT_CODE_FAILURE;

#[unsafe(no_mangle)]
extern "C" fn get_module() -> *mut ModuleEntry {
    static ENTRY: StaticModuleEntry = StaticModuleEntry::new();
    ENTRY.get_or_init(|| {
        let module = ModuleBuilder::new("rpool", env!("CARGO_PKG_VERSION"))
            .startup_function(startup)
            .shutdown_function(shutdown)
            .request_shutdown_function(request_shutdown)
            .post_deactivate_function(post_deactivate)
            .info_function(print_info);
        let functions = api::FUNCTIONS.iter().map(zend::Signature::to_builder);
        let (mut entry, _, allocations): (ModuleEntry, _, _) = functions
            .fold(module, ModuleBuilder::function)
            .try_into()
            .expect("the module's names are constants");
        entry.deps = list_dependencies().cast();
        (entry, allocations)
    })
}

/// PHP starts these first, regardless of the order of the `extension=` lines.
fn list_dependencies() -> *const sys::zend_module_dep {
    let dependency = |name: Option<&'static CStr>, kind: u32| sys::zend_module_dep {
        name: name.map_or(ptr::null(), CStr::as_ptr),
        rel: ptr::null(),
        version: ptr::null(),
        type_: kind as u8,
    };
    let list = vec![
        dependency(Some(c"pdo"), sys::MODULE_DEP_REQUIRED),
        dependency(Some(c"pdo_pgsql"), sys::MODULE_DEP_OPTIONAL),
        dependency(Some(c"pgsql"), sys::MODULE_DEP_OPTIONAL),
        dependency(None, 0),
    ];
    list.leak().as_ptr()
}

extern "C" fn startup(_kind: c_int, module: c_int) -> c_int {
    zend::run_callback(FAILURE, || {
        let started =
            pdo::register::<Handle>(api::pgsql::METHODS).and_then(|()| api::declare_classes());
        if let Err(reason) = started {
            zend::emit_warning(&format!("rpool cannot start: {reason}"));
            return FAILURE;
        }
        pgsql::replace_functions();
        settings::register(module);
        zend::observe_fiber_end(active_handles::remove_fiber);
        SUCCESS
    })
}

extern "C" fn shutdown(_kind: c_int, module: c_int) -> c_int {
    zend::run_callback(FAILURE, || {
        zend::ini::unregister(module);
        pdo::unregister();
        zend::hook::uninstall();
        // Threaded servers and Apache start the module again in the same process.
        if zend::is_process_exit_after_shutdown() {
            rpool_core::shutdown();
        }
        SUCCESS
    })
}

/// Session handlers and stream wrappers still query after this, so it releases nothing that
/// they can reach.
extern "C" fn request_shutdown(_kind: c_int, _module: c_int) -> c_int {
    zend::run_callback((), pgsql::clear_default_link);
    zend::run_callback((), log::forward_warnings);
    SUCCESS
}

extern "C" fn post_deactivate() -> c_int {
    zend::run_callback((), pgsql::forget_links);
    zend::run_callback((), active_handles::reclaim_all);
    SUCCESS
}

unsafe extern "C" fn print_info(module: *mut ModuleEntry) {
    let replaced = if settings::replaces_pgsql() {
        "rpool:, pgsql:"
    } else {
        "rpool:"
    };
    info_table_start!();
    info_table_row!("Connection pool for PostgreSQL", "enabled");
    info_table_row!("Version", env!("CARGO_PKG_VERSION"));
    info_table_row!("Pooled DSN prefixes", replaced);
    let pools_functions =
        settings::replaces_pgsql() && zend::find_extension_address(c"pgsql").is_some();
    info_table_row!(
        "Pooled pg_* functions",
        if pools_functions { "yes" } else { "no" }
    );
    info_table_end!();
    // SAFETY: PHP passes this module's own entry.
    unsafe { sys::display_ini_entries(module) };
}
