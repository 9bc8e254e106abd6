//! Registering the driver as `rpool:`, and as `pgsql:` instead of the stock driver.

use std::ffi::CStr;
use std::ptr;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering};

use ext_php_rs::alloc::estrdup;
use ext_php_rs::types::Zval;

use super::dbh::Dbh;
use super::dbh_methods::{DriverHandle, connect_as_pgsql, connect_as_rpool};
use super::hooks;
use super::library::{self, StartupCell, get_library};
use super::pgsql_class::{self, PgsqlMethod, get_handle_class};
use super::stock_driver::Factory;
use crate::zend::{self, Object, catch_bailout, sys};

struct Driver(sys::pdo_driver_t);

impl Driver {
    const fn new(name: &'static CStr, factory: Factory) -> Self {
        Self(sys::pdo_driver_t {
            driver_name: name.as_ptr(),
            driver_name_len: name.count_bytes(),
            api_version: sys::PDO_DRIVER_API as _,
            db_handle_factory: Some(factory),
        })
    }

    fn register(&'static self) -> bool {
        // SAFETY: PDO keeps the pointers, and both live as long as it does. No other thread runs PHP.
        unsafe {
            let registered = (get_library().php_pdo_register_driver)(&self.0);
            #[cfg(php84)]
            (get_library().php_pdo_register_driver_specific_ce)(
                &self.0,
                get_handle_class().as_ptr(),
            );
            registered == sys::ZEND_RESULT_CODE_SUCCESS
        }
    }

    /// Removes whichever driver has this one's name.
    fn unregister(&self) {
        // SAFETY: PDO only reads the name. No other thread runs PHP.
        unsafe { (get_library().php_pdo_unregister_driver)(&self.0) };
    }
}

static RPOOL: StartupCell<Driver> = StartupCell::new();
static PGSQL: StartupCell<Driver> = StartupCell::new();
static HAS_REPLACED_PGSQL: AtomicBool = AtomicBool::new(false);

/// Registers `H` as the driver `rpool`, with `methods` as its pdo_pgsql-specific methods.
pub fn register<H: DriverHandle>(methods: &'static [PgsqlMethod]) -> Result<(), String> {
    library::load()?;
    let has_stock_driver = zend::find_extension_address(c"pdo_pgsql").is_some();
    pgsql_class::declare(methods, has_stock_driver)?;
    hooks::install::<H>(methods, has_stock_driver)
        .ok_or("this PDO lacks a method that rpool relies on")?;
    RPOOL.set(Driver::new(c"rpool", connect_as_rpool::<H>));
    PGSQL.set(Driver::new(c"pgsql", connect_as_pgsql::<H>));
    RPOOL
        .get()
        .register()
        .then_some(())
        .ok_or("PDO already has a driver named rpool".into())
}

pub fn unregister() {
    hooks::uninstall();
    RPOOL.get().unregister();
    if HAS_REPLACED_PGSQL.swap(false, Ordering::Relaxed) {
        PGSQL.get().unregister();
    }
}

/// Takes over the name `pgsql`. That changes PDO's table, so no other thread may be running PHP.
pub fn replace_pgsql() -> bool {
    if !HAS_REPLACED_PGSQL.load(Ordering::Relaxed) {
        PGSQL.get().unregister();
        HAS_REPLACED_PGSQL.store(PGSQL.get().register(), Ordering::Relaxed);
    }
    HAS_REPLACED_PGSQL.load(Ordering::Relaxed)
}

/// A new PDO object for `handle`, in the state that its constructor would leave it.
pub fn create_object<H: DriverHandle>(handle: &Rc<H>) -> Zval {
    let mut object = Zval::new();
    // SAFETY: the class is concrete, and its new object has a zeroed handle that PDO frees. PDO
    // only reads the driver.
    catch_bailout(|| unsafe {
        sys::object_init_ex(&mut object, get_handle_class().as_ptr());
        let dbh = Dbh::from_object(Object::new(object.value.obj)).expect("a PDO object");
        dbh.attach(handle.clone());
        let dbh = &mut *dbh.0;
        dbh.driver = ptr::from_ref(&RPOOL.get().0).cast_mut();
        dbh.data_source = estrdup("");
        dbh.default_fetch_type = sys::PDO_FETCH_BOTH as _;
        dbh.error_mode = sys::PDO_ERRMODE_EXCEPTION as _;
        dbh.set_auto_commit(true.into());
    });
    object
}
