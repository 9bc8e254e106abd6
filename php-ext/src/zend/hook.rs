//! Replacing the functions of another extension, with the originals as a fallback.

use std::ffi::CStr;
use std::sync::atomic::{AtomicPtr, Ordering};

use ext_php_rs::types::Zval;
use ext_php_rs::zend::ExecuteData;
use foldhash::HashMap;

use super::arguments::Arguments;
use super::bailout::{catch_bailout, run_callback};
use super::call::{Call, FunctionHandler};
use super::globals::is_exception_pending;
use super::{sys, value};

/// The reason that a replacement returns no value.
pub enum Exit {
    /// The original function takes the call. It also reports invalid arguments, in its own words.
    Original,
    Thrown,
}

pub type Replacement = fn(&mut Arguments<'_>) -> Result<Zval, Exit>;

struct Hook {
    original: FunctionHandler,
    replacement: Replacement,
}

struct Hooks {
    is_enabled: fn() -> bool,
    by_name: HashMap<Box<[u8]>, Hook>,
}

/// Set at each start-up, as a server that restarts PHP may load the extension at another address.
static HOOKS: AtomicPtr<Hooks> = AtomicPtr::new(std::ptr::null_mut());

/// Hooks the functions of `extension` for which `find_replacement` returns one. Call it at start-up,
/// whatever `is_enabled` returns: JIT code holds the addresses of handlers, and FPM's pools share it.
pub fn install(
    extension: &CStr,
    is_enabled: fn() -> bool,
    find_replacement: fn(&[u8]) -> Option<Replacement>,
) {
    let mut by_name = HashMap::default();
    // SAFETY: at start-up the table holds only internal functions, and no request runs. The two
    // handler types differ only in that ours takes references for pointers that are never null.
    unsafe {
        for (_, entry) in value::iter_elements((*sys::ext_php_rs_compiler_globals()).function_table)
        {
            let function = &mut (*(*entry).value.func).internal_function;
            let name = (*function.function_name).as_bytes();
            if function
                .module
                .as_ref()
                .is_some_and(|module| CStr::from_ptr(module.name) == extension)
                && let Some(replacement) = find_replacement(name)
            {
                let slot = (&raw mut function.handler).cast::<FunctionHandler>();
                let original = slot.replace(dispatch);
                by_name.insert(
                    name.into(),
                    Hook {
                        original,
                        replacement,
                    },
                );
            }
        }
    }
    let hooks = Box::new(Hooks {
        is_enabled,
        by_name,
    });
    HOOKS.store(Box::into_raw(hooks), Ordering::Release);
}

/// Restores the original handlers. Call it at shutdown.
pub fn uninstall() {
    // SAFETY: the pointer is null or a table that is never freed. No request runs at shutdown.
    unsafe {
        let Some(hooks) = HOOKS.load(Ordering::Acquire).as_ref() else {
            return;
        };
        let functions = (*sys::ext_php_rs_compiler_globals()).function_table;
        for (name, hook) in &hooks.by_name {
            let entry = sys::zend_hash_str_find(functions, name.as_ptr().cast(), name.len());
            if let Some(entry) = entry.as_ref() {
                let slot = &raw mut (*entry.value.func).internal_function.handler;
                slot.cast::<FunctionHandler>().write(hook.original);
            }
        }
    }
}

fn get_hooks() -> &'static Hooks {
    // SAFETY: only hooked functions get here, so `install` has stored a table, which is never freed.
    unsafe { &*HOOKS.load(Ordering::Acquire) }
}

extern "C" fn dispatch(frame: &mut ExecuteData, result: &mut Zval) {
    let (hooks, call) = (get_hooks(), Call::new(frame));
    let hook = &hooks.by_name[call.name()];
    if (hooks.is_enabled)() && call.raw_arguments().len() <= call.parameter_count() {
        let run = || (hook.replacement)(&mut Arguments::new(&call));
        match run_callback(Err(Exit::Thrown), run) {
            Ok(value) => return *result = value,
            Err(Exit::Original) if !is_exception_pending() => {}
            Err(_) => return,
        }
    }
    (hook.original)(frame, result);
}

/// Calls the original function with its first argument replaced.
pub fn call_original(arguments: &mut Arguments<'_>, first_argument: Zval) -> Zval {
    let (call, mut result) = (arguments.call(), Zval::new());
    assert!(arguments.count() > 0);
    let original = get_hooks().by_name[call.name()].original;
    // SAFETY: the frame is live and has a first argument. That is restored afterwards, so that the
    // text which `arguments` has returned stays valid.
    catch_bailout(|| unsafe {
        let slot = call.argument_slots().cast::<Zval>();
        let previous = slot.replace(first_argument);
        original(&mut *call.as_ptr(), &mut result);
        drop(slot.replace(previous));
    });
    result
}
