"""The tests that pass on psycopg and fail under `replace_psycopg()`, by reason.

Each line has a module and its tests, without `test_`, `_async`, classes and parameters.
`*` is every test of the module. docs/python.md and docs/python-types.md have the differences.
"""

INTERNALS = {
    "They call psycopg's private functions, or read its private attributes.": """
        adapt: optimised_adapters str_list_dumper_binary str_list_dumper_text
        connection: get_connection_params multi_hosts
        connection_info: encoding
        copy: copy_query worker_error_propagated worker_life
        cursor: query_params_execute query_params_executemany
        cursor_client: query_params_execute query_params_executemany
        cursor_common: execute_sequence query_parse_cache_size
        cursor_raw: query_params_execute query_params_executemany
        cursor_server: itersize query_params
        encodings: *
        errors: blank_sqlstate exception_class_fallback
        gevent: patched_dont_use_wait_c unpatched_still_use_wait_c
        notify: notifies_blocking
        pipeline: auto_prepare pipeline pipeline_processed_at_exit prepare_error
        query: *
        rows: namedtuple_row tuple_row
        sql: as_bytes
        transaction: named_savepoints_exception_exit named_savepoints_successful_exit
        types/composite: register_scope
    """,
    "They use libpq's functions, its version, or its raw values.": """
        adapt: dumper_protocol
        capabilities: build_or_import_msg caching has_capability impl_build_error
        connection: context_active_rollback_no_clobber
        connection_info: dsn_no_password error_message no_password
        cursor_common: binary_cursor_execute binary_cursor_text_override execute_binary
        cursor_common: stream_binary_cursor stream_binary_cursor_text_override stream_execute_binary
        cursor_server: binary_cursor_execute binary_cursor_text_override execute_binary
        errors: pgconn_error pgresult_pickle strip_severity_l10n strip_severity_unstripped
        pool/pool: active_close
        pool/pool_null: active_close
        sql: quote_stable_despite_deranged_libpq
        transaction: context_active_rollback_no_clobber
    """,
    "They inspect or time psycopg_pool's workers, scheduler and idle connection objects.": """
        pool/pool: check check_backoff concurrent_filling grow open_wait reconnect shrink spike
        pool/pool: wait_ready
        pool/pool_common: close_no_tasks del_stops_threads jitter reopen
        pool/pool_null: wait_ready
        pool/sched: *
    """,
}

DIFFERENCES = {
    "The statement cache, not `prepare` or `prepare_threshold`, selects what is prepared.": """
        pipeline: prepared
        prepared: *
    """,
    "A cached statement's results are binary for some types.": """
        types/numeric: load_int
        types/string: load_1byte
    """,
    "A small int is int4, and a list of numbers takes the widest type.": """
        adapt: dump list_dumper
        types/array: mix_types numbers_array
        types/numeric: dump_int_subtypes
    """,
    "Arrays of unknown types are decoded, and an untyped parameter is retried as text.": """
        types/array: array_register
        types/string: dump_text_oid
    """,
    "SQL_ASCII is read as UTF-8, and an encoding error is raised when text is sent or read.": """
        connection_info: set_encoding_unsupported
        cursor_client: mogrify_badenc
        types/string: load_ascii text_array_ascii
    """,
    "Committing a failed transaction raises, and blocks out of order close the connection.": """
        concurrency: transaction_concurrency
        connection: auto_transaction_fail
        pipeline: outer_transaction_error
    """,
    "Messages, logs and the classes of option errors differ.": """
        connection: connect_tsa_bad context_inerror_rollback_no_clobber
        pool/pool: fail_rollback_close
        pool/pool_null: fail_rollback_close
        types/datetime: overflow_message
    """,
    "An AsyncConnection's transaction attributes are assignable.": """
        connection: autocommit_readonly_property transaction_param_readonly_property
    """,
    "A named cursor calls its row factory for each fetch, and needs no closing.": """
        cursor_server: row_factory warn_close
    """,
    "A cancellation is not awaited, and an error that ends the session is an OperationalError.": """
        concurrency: ctrl_c_handler
        connection: cancel_safe_error cancel_safe_timeout right_exception_on_session_timeout
    """,
    "`stop_after` is exact.": """
        notify: stop_after_batch
    """,
    "The pool lends new objects, newest connection first, and replaces broken or old ones.": """
        pool/pool: closed_putconn connect_no_check max_lifetime uniform_use
    """,
    "Waiting requests retry a failed login, and `resize` and `reset` act at once.": """
        pool/pool: reconnect_after_grow_failed reconnect_failure refill_on_check resize
        pool/pool_null: reset
    """,
    "A null pool closes a cancelled request's connection after 0.5 s.": """
        pool/pool_common: cancellation_in_queue
    """,
    "It allows 50 ms in total for what the first logins and statements add to four waits.": """
        pool/pool_common: stats_usage
    """,
    "There is no `connections_ms`, and an omitted `open` gives no warning.": """
        pool/pool: stats_connect
        pool/pool_common: create_warning
        pool/pool_noasyncio: cant_create_open_outside_loop
        pool/pool_null: stats_connect
    """,
}

KNOWN_FAILURES = {
    (module.strip(), test)
    for lines in (INTERNALS | DIFFERENCES).values()
    for module, _, tests in (line.partition(":") for line in lines.strip().splitlines())
    for test in tests.split()
}
