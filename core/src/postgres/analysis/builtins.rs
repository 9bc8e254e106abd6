//! The effects of PostgreSQL's own functions, and of well-known extensions' C functions.

use super::effects::Flags;

/// For a lowercase `name` in call position. `None` if the name is not in this table.
pub(super) fn get_function_flags(name: &[u8]) -> Option<Flags> {
    let has_prefix = |prefixes: &[&[u8]]| prefixes.iter().any(|prefix| name.starts_with(prefix));
    Some(match name {
        b"set_config_by_name" => Flags::WORST_CASE,
        b"setseed"
        | b"pg_backup_start"
        | b"pg_start_backup"
        | b"pg_replication_origin_session_setup" => Flags::UNRESETTABLE,
        b"nextval" | b"setval" => Flags::ADVANCES_SEQUENCE | Flags::READS_DATA,
        b"pg_backend_pid" => Flags::OBSERVES_BACKEND_PID | Flags::READS_SESSION,
        b"currval" | b"lastval" => Flags::READS_SESSION | Flags::READS_SEQUENCE,
        b"pg_my_temp_schema" | b"current_schemas" => {
            Flags::OBSERVES_TEMP_SCHEMA | Flags::READS_SESSION
        }
        b"pg_notify"
        | b"txid_current"
        | b"pg_current_xact_id"
        | b"pg_export_snapshot"
        | b"pg_logical_emit_message"
        | b"loread"
        | b"lowrite" => Flags::WRITES | Flags::READS_DATA,
        b"now" | b"transaction_timestamp" | b"age" => Flags::READS_DATA | Flags::READS_START_TIME,
        b"clock_timestamp"
        | b"statement_timestamp"
        | b"timeofday"
        | b"random"
        | b"random_normal"
        | b"gen_random_uuid"
        | b"uuidv4"
        | b"uuidv7" => Flags::READS_DATA,
        b"current_schema"
        | b"current_query"
        | b"row_security_active"
        | b"inet_client_addr"
        | b"inet_client_port" => Flags::READS_SESSION,
        // Keywords that precede a parenthesis, and the most common functions without effects.
        b"select"
        | b"from"
        | b"where"
        | b"and"
        | b"or"
        | b"not"
        | b"in"
        | b"exists"
        | b"any"
        | b"all"
        | b"as"
        | b"on"
        | b"using"
        | b"join"
        | b"lateral"
        | b"values"
        | b"when"
        | b"then"
        | b"else"
        | b"by"
        | b"over"
        | b"filter"
        | b"union"
        | b"conflict"
        | b"distinct"
        | b"having"
        | b"returning"
        | b"array"
        | b"row"
        | b"cast"
        | b"extract"
        | b"coalesce"
        | b"nullif"
        | b"greatest"
        | b"least"
        | b"count"
        | b"sum"
        | b"min"
        | b"max"
        | b"avg"
        | b"lower"
        | b"upper"
        | b"length"
        | b"concat"
        | b"format"
        | b"round"
        | b"version"
        | b"numeric"
        | b"varchar"
        | b"unnest"
        | b"generate_series"
        | b"array_agg"
        | b"string_agg"
        | b"limit"
        | b"offset"
        | b"like"
        | b"ilike"
        | b"between"
        | b"case"
        | b"abs"
        | b"trim"
        | b"substring"
        | b"replace"
        | b"date_trunc"
        | b"to_char"
        | b"row_number"
        | b"rank"
        | b"json_agg"
        | b"jsonb_agg"
        | b"json_build_object"
        | b"jsonb_build_object"
        | b"to_json"
        | b"to_jsonb" => Flags::empty(),
        [b'p', b'g', b'_', rest @ ..] => match rest.strip_prefix(b"try_").unwrap_or(rest) {
            lock if lock.starts_with(b"advisory_xact") => Flags::WRITES,
            lock if lock.starts_with(b"advisory_lock") => Flags::HOLDS_LOCK,
            lock if lock.starts_with(b"advisory_unlock") => {
                Flags::RELEASES_STATE | Flags::READS_SESSION
            }
            // The slot can be temporary.
            slot if slot.ends_with(b"_replication_slot") && slot.starts_with(b"c") => {
                Flags::UNRESETTABLE
            }
            _ => Flags::READS_SESSION | Flags::CALLS_SYSTEM_FUNCTION,
        },
        _ if has_prefix(&[b"dblink"]) => Flags::UNRESETTABLE | Flags::READS_DATA,
        _ if has_prefix(&[b"lo_"]) => Flags::WRITES | Flags::READS_DATA,
        _ if has_prefix(&[b"has_", b"to_reg", b"txid_"]) => {
            Flags::READS_SESSION | Flags::CALLS_UNKNOWN_FUNCTION
        }
        _ => return None,
    })
}

/// For the functions that are written without parentheses.
pub(super) fn get_keyword_flags(word: &[u8]) -> Flags {
    match word {
        b"current_user" | b"current_role" | b"session_user" | b"system_user" | b"user"
        | b"current_schema" => Flags::READS_SESSION,
        b"current_date" | b"current_time" | b"current_timestamp" | b"localtime"
        | b"localtimestamp" => Flags::READS_DATA | Flags::READS_START_TIME,
        _ => Flags::empty(),
    }
}

/// The index of the argument that a call with `argument_count` arguments runs as a query.
pub(super) fn find_query_argument(
    name: &[u8],
    argument_count: impl Fn() -> usize,
) -> Option<usize> {
    match name {
        b"ts_rewrite" => (argument_count() == 2).then_some(1),
        _ => (name == b"ts_stat"
            || name.starts_with(b"query_to_xml")
            || name.starts_with(b"crosstab"))
        .then_some(0),
    }
}

/// Whether the function reads the relations that its arguments select.
pub(super) fn reads_computed_relation(name: &[u8]) -> bool {
    let prefixes: [&[u8]; 3] = [b"table_to_xml", b"schema_to_xml", b"database_to_xml"];
    prefixes.iter().any(|prefix| name.starts_with(prefix))
}

/// For a user-defined function in C, whose code cannot be read.
pub(super) fn get_c_function_flags(name: &[u8], volatility: u8) -> Flags {
    let harmless: [&[u8]; 6] = [
        b"uuid_generate_",
        b"gen_random_",
        b"gen_salt",
        b"pgp_",
        b"moddatetime",
        b"insert_username",
    ];
    match volatility {
        b'i' => Flags::empty(),
        b's' => Flags::READS_DATA,
        _ if harmless.iter().any(|prefix| name.starts_with(prefix)) => Flags::READS_DATA,
        _ => Flags::READS_DATA | Flags::WRITES | Flags::HOLDS_STATE | Flags::HIDES_PARSE_SETTING,
    }
}
