//! The text of rpool's own queries, apart from the catalog query.

use std::fmt::Write;

use crate::postgres::analysis::CustomSetting;
use crate::postgres::session::Fingerprint;

/// Each statement with its command tag. DISCARD ALL would also drop the statement cache.
pub(super) const RESET: [(&str, &str); 6] = [
    ("CLOSE ALL", "CLOSE CURSOR ALL"),
    ("SET SESSION AUTHORIZATION DEFAULT", "SET"),
    ("RESET ALL", "RESET"),
    ("UNLISTEN *", "UNLISTEN"),
    ("DISCARD SEQUENCES", "DISCARD SEQUENCES"),
    (
        "SELECT pg_catalog.pg_my_temp_schema(), current_user, pg_catalog.pg_advisory_unlock_all()",
        "SELECT 1",
    ),
];

/// These are prepared together with the guarded reset.
pub(super) const TRANSACTION_COMMANDS: [&[u8]; 4] =
    [b"BEGIN", b"COMMIT", b"SAVEPOINT rpool", b"RELEASE rpool"];

/// A default of SERIALIZABLE READ ONLY DEFERRABLE would wait for other transactions.
pub(super) const USE_READ_COMMITTED: &str = "SET transaction_isolation = 'read committed'";

/// SET LOCAL would cause a warning outside a transaction block.
pub(super) const DISABLE_JIT_AND_TIMEOUT: &str = "SELECT pg_catalog.set_config('jit', 'off', true), \
    pg_catalog.set_config('statement_timeout', '0', true)";

/// Replaces the last statement of [`RESET`] with one that fails instead of returning what to check.
/// `None` if `role` has a character whose meaning depends on settings.
pub(super) fn build_reset_assertion(role: &[u8]) -> Option<String> {
    let is_plain = role
        .iter()
        .all(|byte| matches!(byte, b' '..=b'~') && !b"'\\".contains(byte));
    is_plain.then(|| {
        format!(
            "SELECT pg_catalog.pg_advisory_unlock_all() WHERE 1 / (pg_catalog.pg_my_temp_schema() = 0 \
             AND current_user = '{}')::pg_catalog.int4 = 1",
            String::from_utf8_lossy(role)
        )
    })
}

/// Fails unless `query` returns the catalog of `snapshot` and the login of `latest`.
pub(super) fn build_fingerprint_assertion(
    query: &str,
    snapshot: &Fingerprint,
    latest: &Fingerprint,
) -> String {
    let Fingerprint {
        code,
        relations,
        columns,
        ..
    } = snapshot;
    let Fingerprint {
        login,
        login_changed_at,
        ..
    } = latest;
    format!(
        "SELECT 1 / (COALESCE(a, 0) = {code} AND COALESCE(b, 0) = {relations} AND COALESCE(c, 0) = {columns} \
         AND COALESCE(d, 0) = {login} AND COALESCE(e, 0) = {login_changed_at} AND f IS TRUE)::pg_catalog.int4 \
         FROM ({query}) fingerprint (kind, a, b, c, xid, d, e, f)"
    )
}

pub(super) const IDENTITY: &str = "SELECT pg_catalog.pg_backend_pid(), current_user, \
    pg_catalog.quote_ident(session_user)::pg_catalog.regrole::pg_catalog.oid, \
    (1e6 * pg_catalog.date_part('epoch', pg_catalog.pg_postmaster_start_time()))::pg_catalog.int8, \
    (1e6 * pg_catalog.date_part('epoch', pg_catalog.now()))::pg_catalog.int8, \
    pg_catalog.txid_snapshot_xmin(pg_catalog.txid_current_snapshot()), \
    pg_catalog.current_setting('default_transaction_isolation')";

/// Whether the server, the database or the role has over 80% of the connections it may have.
pub(super) const CONNECTION_COUNT: &str = "SELECT \
    (SELECT pg_catalog.sum(pg_catalog.pg_stat_get_db_numbackends(oid)) FROM pg_catalog.pg_database) \
        > 0.8 * (pg_catalog.current_setting('max_connections')::int \
            - pg_catalog.current_setting('superuser_reserved_connections')::int) \
    OR (SELECT pg_catalog.pg_stat_get_db_numbackends(oid) > 0.8 * datconnlimit \
        FROM pg_catalog.pg_database \
        WHERE datname = pg_catalog.current_database() AND datconnlimit > 0) \
    OR (SELECT (SELECT pg_catalog.count(*) FROM pg_catalog.pg_stat_get_activity(NULL) \
            WHERE usesysid = r.oid) > 0.8 * rolconnlimit \
        FROM pg_catalog.pg_roles r WHERE rolname = session_user AND rolconnlimit > 0)";

pub(super) const SERVER_ROLE: &str = "SELECT pg_catalog.pg_is_in_recovery(), \
    pg_catalog.current_setting('default_transaction_read_only')";

/// A number that changes with the stored settings of the login `role`, and with any role's password.
fn build_login_fingerprint(role: &str, server_version: u32) -> String {
    // 1260 is `pg_authid`. Before version 15, reading a statistic can take tens of milliseconds.
    let role_updates = if server_version >= 150_000 {
        "pg_catalog.pg_stat_get_tuples_updated(1260)"
    } else {
        "0"
    };
    format!(
        "(SELECT {role_updates} + COALESCE(pg_catalog.sum(pg_catalog.hashtext(xmin::pg_catalog.text)), 0) \
         FROM pg_catalog.pg_db_role_setting WHERE setrole IN (0, {role}))"
    )
}

pub(super) fn build_login_state_query(server_version: u32) -> String {
    let role = "pg_catalog.quote_ident(session_user)::pg_catalog.regrole::pg_catalog.oid";
    let has_login_trigger = match server_version {
        170_000.. => {
            "EXISTS (SELECT FROM pg_catalog.pg_event_trigger WHERE evtevent = 'login' AND evtenabled <> 'D')"
        }
        _ => "false",
    };
    format!(
        "SELECT {}, {has_login_trigger}",
        build_login_fingerprint(role, server_version)
    )
}

/// The settings that a login trigger or a proxy has set, as hexadecimal UTF-8, so that neither
/// their text nor the client encoding can change the SQL that restores them.
pub(super) fn build_login_settings_query(custom_names: &[CustomSetting]) -> String {
    let mut sql = "SELECT pg_catalog.encode(pg_catalog.convert_to(name, 'UTF8'), 'hex'), \
        pg_catalog.encode(pg_catalog.convert_to(pg_catalog.current_setting(name, true), 'UTF8'), 'hex') \
        FROM (SELECT name, 0 FROM pg_catalog.pg_settings WHERE source = 'session' AND name !~ '^transaction_(isolation|read_only|deferrable)$' \
        UNION ALL VALUES ('session_authorization', 1), ('role', 2)".to_owned();
    for name in custom_names {
        let _ = write!(sql, ", ('{}', 0)", name.as_str());
    }
    sql + ") setting (name, rank) WHERE pg_catalog.current_setting(name, true) IS NOT NULL ORDER BY rank"
}

/// Adds a row of the login settings query to the statement that restores them.
pub(super) fn append_login_setting(sql: &mut String, name: &[u8], value: &[u8]) -> Option<()> {
    let decode = |digits: &[u8]| {
        let digits = str::from_utf8(digits)
            .ok()
            .filter(|_| digits.iter().all(u8::is_ascii_hexdigit))?;
        Some(format!(
            "pg_catalog.convert_from(pg_catalog.decode('{digits}', 'hex'), 'UTF8')"
        ))
    };
    let separator = if sql.is_empty() { "SELECT" } else { "," };
    write!(
        sql,
        "{separator} pg_catalog.set_config({}, {}, false)",
        decode(name)?,
        decode(value)?
    )
    .ok()
}

/// Without `is_complete` it reads only the columns, and its row has the kind `C` instead of `F`.
pub(super) fn build_fingerprint_query(
    role_oid: u32,
    watched_relations: &[u32],
    is_complete: bool,
    server_version: u32,
) -> String {
    let oids: Vec<_> = watched_relations.iter().map(u32::to_string).collect();
    let words: Vec<_> = include_str!("fingerprint.sql").split_whitespace().collect();
    let role = format!("{role_oid}::pg_catalog.oid");
    words
        .join(" ")
        .replace("@LOGIN@", &build_login_fingerprint(&role, server_version))
        .replace("@IS_COMPLETE@", &is_complete.to_string())
        .replace("@ROLE@", &role)
        .replace("@WATCHED@", &oids.join(","))
}
