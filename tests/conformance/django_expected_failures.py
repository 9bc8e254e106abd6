"""The tests of Django's that fail on rpool, each for naming psycopg's classes or internals."""

import django

_TESTS = "backends.postgresql.tests.Tests."

EXPECTED_FAILURES = {
    _TESTS + "test_bypass_timezone_configuration": (
        "It builds the psycopg backend's wrapper and calls its private _configure_connection,"
        " which finds no SET to send: rpool gave the time zone at login."
    ),
    _TESTS + "test_connect_role": (
        "It expects the error of SET ROLE. rpool sets the role at login, whose errors are"
        " OperationalError."
    ),
    _TESTS + "test_connect_server_side_binding": "It expects the psycopg backend's cursor class.",
    _TESTS + "test_pooling_health_checks": "It reads the private _check of psycopg's pool.",
}
if django.VERSION >= (6, 1):
    EXPECTED_FAILURES[_TESTS + "test_pool_check_can_be_overridden"] = (
        "It reads the private _check of psycopg's pool."
    )

TRANSACTION_MODE_FAILURES = {
    "backends.postgresql.tests.Tests.test_connect_pool": "expects idle borrowers to fill the pool",
}
