"""Pool options and libpq keywords in the options array of `new PDO`, and `pooling=off`."""

import pytest

REPLACE_PGSQL = {"rpool.replace_pgsql": 1}
CONNECT = """
function open(string $variable, array $options, string $suffix = ''): PDO {
    return new PDO(getenv($variable) . $suffix, null, null, $options);
}
"""
both_prefixes = pytest.mark.parametrize("variable", ["DSN", "PGSQL_DSN"])


@both_prefixes
@pytest.mark.session_mode
def test_options_array_overrides_the_dsn(run_php, variable):
    script = """
        $options = [
            'max_size' => 1,
            'init_sql' => "set work_mem = '7MB'",
            'application_name' => 'from array',
            'leak_warning' => null,
            PDO::ATTR_CASE => PDO::CASE_UPPER,
        ];
        $db = open($argv[1], $options, ';max_size=5;application_name=dsn');
        printJson(
            $db->query('show work_mem')->fetch(PDO::FETCH_ASSOC),
            fetchScalar($db, 'show application_name'),
            catchError(fn() => open($argv[1], $options, ';max_size=5;application_name=dsn'))[0],
        );
    """
    assert run_php(CONNECT + script, variable, ini=REPLACE_PGSQL) == [
        {"WORK_MEM": "7MB"},
        "from array",
        "Rpool\\PoolTimeout",
    ]


@both_prefixes
def test_invalid_option_value_is_rejected_by_name(run_php, variable):
    script = """
        printJson(array_map(
            fn($options) => catchError(fn() => open($argv[1], $options))[2],
            [['max_size' => 0], ['init_sql' => []], ['pooling' => 'maybe']],
        ));
    """
    size, sql, pooling = run_php(CONNECT + script, variable, ini=REPLACE_PGSQL)
    assert 'invalid max_size value: "0"' in size
    assert 'option "init_sql" must be a number, a bool or UTF-8 text' in sql
    assert 'invalid pooling value: "maybe"' in pooling


def test_unknown_name_is_ignored_only_for_a_pgsql_dsn(run_php):
    script = """
        printJson(
            catchError(fn() => open('DSN', ['max_sise' => 1]))[2],
            fetchScalar(open('PGSQL_DSN', ['max_sise' => 1, 'retry' => [1, 2]]), 'select 1'),
        );
    """
    message, value = run_php(CONNECT + script, ini=REPLACE_PGSQL)
    assert message.endswith('invalid connection option "max_sise"')
    assert value == 1


@both_prefixes
def test_persistent_handle_is_not_reused_with_other_options(run_php, variable):
    script = """
        $open = fn(string $size, bool|string $key = true) => open($argv[1], [
            PDO::ATTR_PERSISTENT => $key,
            'init_sql' => "set work_mem = '$size'",
        ]);
        $show = fn(PDO $db) => fetchScalar($db, 'show work_mem');
        $sequential = [$show($open('5MB')), $show($open('6MB')), $show($open('5MB'))];
        $held = $open('5MB');
        $held->beginTransaction();
        printJson(
            $sequential,
            getPid($open('5MB')) === getPid($held),
            catchError(fn() => $open('6MB'))[2],
            $show($open('6MB', 'second')),
            [$show($held), $held->inTransaction()],
        );
    """
    sequential, is_shared, message, second, held = run_php(
        CONNECT + script, variable, ini=REPLACE_PGSQL
    )
    assert (sequential, is_shared) == (["5MB", "6MB", "5MB"], True)
    assert "set ATTR_PERSISTENT to a distinct string" in message
    assert (second, held) == ("6MB", ["5MB", True])


def test_pooling_option_selects_the_driver(run_php):
    script = """
        $version = phpversion('rpool');
        $isPooled = fn(PDO $db) => $db->getAttribute(PDO::ATTR_CLIENT_VERSION) === $version;
        $options = ['pooling' => false, 'max_size' => 1, 'application_name' => "a'b"];
        $stock = open('PGSQL_DSN', $options);
        $persistent = ['pooling' => 'off', PDO::ATTR_PERSISTENT => true];
        printJson(
            $isPooled($stock),
            fetchScalar($stock, 'show application_name'),
            $isPooled(open('PGSQL_DSN', ['pooling' => true], ';pooling=off')),
            $isPooled(open('DSN', [], ';pooling=on')),
            catchError(fn() => open('DSN', ['pooling' => 'off']))[2],
            catchError(fn() => openPool(['pooling' => 'off']))[2],
            catchError(fn() => open('PGSQL_DSN', $persistent))[2],
        );
    """
    *values, wrong_prefix, pool, persistent = run_php(CONNECT + script, ini=REPLACE_PGSQL)
    assert values == [False, "a'b", True, True]
    assert 'pooling=off requires new PDO with a "pgsql:" DSN' in wrong_prefix
    assert pool == wrong_prefix
    assert 'with ATTR_PERSISTENT, option "pooling" must be in the DSN' in persistent


@pytest.mark.parametrize("name", ["timezone", "init_sql"])
def test_pooling_off_rejects_session_options_by_name(run_php, name):
    script = """
        printJson(
            catchError(fn() => open('PGSQL_DSN', [], ";pooling=off;$argv[1]=UTC"))[2],
            catchError(fn() => open('PGSQL_DSN', [$argv[1] => 'UTC'], ';pooling=off'))[2],
            fetchScalar(
                open('PGSQL_DSN', [], ";pooling=off;$argv[1]='';options='-c TimeZone=Asia/Tokyo'"),
                'show timezone',
            ),
        );
    """
    in_dsn, in_array, zone = run_php(CONNECT + script, name, ini=REPLACE_PGSQL)
    assert f'option "{name}" cannot be used with pooling=off' in in_dsn
    assert in_array == in_dsn
    assert zone == "Asia/Tokyo"


@pytest.mark.parametrize("pooling", ["on", "off"])
def test_error_for_a_dsn_with_pooling_omits_an_unquoted_password(run_php, pooling):
    script = """
        $suffix = ";pooling=$argv[1];password=my;Hunter2=x";
        printJson(catchError(fn() => open('PGSQL_DSN', ['pooling' => true], $suffix))[2]);
    """
    message = run_php(CONNECT + script, pooling, ini=REPLACE_PGSQL)
    assert "invalid connection option after the password" in message
    assert "Hunter2" not in message


def test_servicefile_names_the_service_file(run_php, tmp_path):
    path = tmp_path / "services"
    path.write_text("[shop]\noptions=-c work_mem=9MB\n")
    script = """
        printJson(fetchScalar(connect(";service=shop;servicefile=$argv[1]"), 'show work_mem'));
    """
    assert run_php(script, path) == "9MB"
