//! Operating system lookups: environment variables, accounts, the locale and small files.

use std::ffi::{CStr, c_char};
use std::fs::File;
use std::hash::{BuildHasher, Hasher};
use std::io::{self, Read};
use std::mem::MaybeUninit;

use crate::postgres::error::{Error, Result};

const MAX_FILE_BYTES: u64 = 16 << 20;

pub fn get_variable(name: &str) -> Result<Option<String>> {
    let value = std::env::var_os(name).map(|value| value.into_string());
    value
        .transpose()
        .map_err(|_| Error::Config(format!("the environment variable {name} is not UTF-8")))
}

/// A hash of the variables that `Config::resolve` reads. It allocates nothing: it runs on every request.
pub fn environment_fingerprint() -> u64 {
    unsafe extern "C" {
        static mut environ: *const *const c_char;
    }
    let mut hasher = foldhash::fast::FixedState::default().build_hasher();
    // SAFETY: `environ` is null or a null-terminated array of C strings. Like `getenv`, this relies
    // on no other thread changing the environment meanwhile.
    unsafe {
        let mut entry = environ;
        while !entry.is_null() && !(*entry).is_null() {
            if matches!(**entry as u8, b'P' | b'H' | b'S') {
                let text = CStr::from_ptr(*entry).to_bytes_with_nul();
                if text.starts_with(b"PG")
                    || text.starts_with(b"HOME=")
                    || text.starts_with(b"SSL_CERT_")
                {
                    hasher.write(text);
                }
            }
            entry = entry.add(1);
        }
    }
    hasher.finish()
}

/// The distribution's certificate file and directories. A bundled OpenSSL's own do not exist.
#[cfg(feature = "bundled-openssl")]
pub fn get_default_certificate_paths() -> (String, String) {
    let found = openssl_probe::probe();
    let to_string = |path: std::path::PathBuf| path.to_string_lossy().into_owned();
    let directories: Vec<_> = found.cert_dir.into_iter().map(to_string).collect();
    let file = found.cert_file.map(to_string).unwrap_or_default();
    (file, directories.join(":"))
}

/// The certificate file and directory that OpenSSL was built with.
#[cfg(not(feature = "bundled-openssl"))]
pub fn get_default_certificate_paths() -> (String, String) {
    unsafe extern "C" {
        safe fn X509_get_default_cert_file() -> *const c_char;
        safe fn X509_get_default_cert_dir() -> *const c_char;
    }
    let paths = [X509_get_default_cert_file(), X509_get_default_cert_dir()];
    // SAFETY: both functions return a static C string.
    let paths = paths.map(|path| unsafe { CStr::from_ptr(path) });
    paths.map(|path| path.to_string_lossy().into_owned()).into()
}

pub fn get_user_name(uid: u32) -> std::result::Result<String, String> {
    get_account(uid)
        .map(|(name, _)| name)
        .ok_or_else(|| format!("local user with ID {uid} does not exist"))
}

pub fn get_home_directory() -> Option<String> {
    get_account(rustix::process::geteuid().as_raw()).map(|(_, home)| home)
}

/// A user's name and home directory.
fn get_account(uid: u32) -> Option<(String, String)> {
    let mut entry = MaybeUninit::<libc::passwd>::uninit();
    let mut strings: Vec<c_char> = vec![0; 16 << 10];
    let mut found = std::ptr::null_mut();
    // SAFETY: every pointer is to a live local of the stated size. On success `found` points to
    // `entry`, whose C strings are in `strings`.
    unsafe {
        libc::getpwuid_r(
            uid,
            entry.as_mut_ptr(),
            strings.as_mut_ptr(),
            strings.len(),
            &mut found,
        );
        let text = |field| CStr::from_ptr(field).to_string_lossy().into_owned();
        found
            .as_ref()
            .map(|entry| (text(entry.pw_name), text(entry.pw_dir)))
    }
}

/// The locale's character set, for `client_encoding=auto`. PostgreSQL accepts these names for the common ones.
pub fn get_locale_encoding() -> String {
    // SAFETY: `nl_langinfo` always returns a C string, and it is copied at once.
    let name = unsafe { CStr::from_ptr(libc::nl_langinfo(libc::CODESET)) }.to_string_lossy();
    match &*name {
        "" | "ANSI_X3.4-1968" | "US-ASCII" | "ASCII" => "SQL_ASCII".into(),
        name => name.replace("CP125", "WIN125"),
    }
}

/// An error completes the sentence "file X …".
pub fn read_text_file(path: &str) -> std::result::Result<Vec<u8>, String> {
    let mut contents = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut contents))
        .map_err(|error| format!("could not be read: {}", describe_error(&error)))?;
    if contents.len() as u64 > MAX_FILE_BYTES {
        return Err(format!("is larger than {MAX_FILE_BYTES} bytes"));
    }
    if contents.contains(&0) {
        return Err("contains NUL bytes; save it as UTF-8, not UTF-16".into());
    }
    Ok(contents)
}

/// Lines without line terminators or a byte order mark.
pub fn split_lines(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    let text = text.strip_prefix(b"\xef\xbb\xbf").unwrap_or(text);
    text.split(|&byte| byte == b'\n').flat_map(|line| {
        line.strip_suffix(b"\r")
            .unwrap_or(line)
            .split(|&byte| byte == b'\r')
    })
}

/// The `strerror` text of `error`, as libpq prints it.
pub fn describe_error(error: &io::Error) -> String {
    let text = error.to_string();
    let text = text
        .strip_prefix("failed to lookup address information: ")
        .unwrap_or(&text);
    text.split(" (os error ").next().unwrap_or(text).to_owned()
}
