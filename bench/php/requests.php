<?php

declare(strict_types=1);

/*
 * One request through each PHP interface: connect, run the statements, release. Each function
 * returns a list of results, each a list of rows.
 */

namespace Bench;

use PDO;
use PDOStatement;

function getPdoOptions(array $spec): array
{
    return match ($spec['driver']) {
        'rpool' => [],
        'default' => [PDO::ATTR_PERSISTENT => true],
        'unprepared' => [PDO::ATTR_PERSISTENT => true, PDO::PGSQL_ATTR_DISABLE_PREPARES => true],
        'emulated' => [PDO::ATTR_PERSISTENT => true, PDO::ATTR_EMULATE_PREPARES => true],
        'new' => [PDO::PGSQL_ATTR_DISABLE_PREPARES => true],
    };
}

function fetchEach(PDOStatement $statement): array
{
    $rows = [];
    while ($row = $statement->fetch(PDO::FETCH_ASSOC)) {
        $rows[] = $row;
    }
    return $rows;
}

function fetchBound(PDOStatement $statement): array
{
    $rows = [];
    $statement->bindColumn(1, $id);
    $statement->bindColumn(2, $title);
    while ($statement->fetch(PDO::FETCH_BOUND)) {
        $rows[] = [$id, $title];
    }
    return $rows;
}

function runStatements(PDO $db, array $statements, string $style): array
{
    $results = [];
    foreach ($statements as [$sql, $parameters, $returnsRows]) {
        $statement = $db->prepare($sql);
        $statement->execute($parameters);
        if ($returnsRows) {
            $results[] = match ($style) {
                'query' => $statement->fetchAll(PDO::FETCH_ASSOC),
                'num' => $statement->fetchAll(PDO::FETCH_NUM),
                'both' => $statement->fetchAll(PDO::FETCH_BOTH),
                'obj' => $statement->fetchAll(PDO::FETCH_OBJ),
                'class' => $statement->fetchAll(PDO::FETCH_CLASS, \stdClass::class),
                'column' => $statement->fetchAll(PDO::FETCH_COLUMN),
                'key_pair' => $statement->fetchAll(PDO::FETCH_KEY_PAIR),
                'func' => $statement->fetchAll(PDO::FETCH_FUNC, fn(...$row) => $row),
                'fetch' => fetchEach($statement),
                'bound' => fetchBound($statement),
                'foreach' => iterator_to_array($statement),
            };
        }
    }
    return $results;
}

function runTransaction(PDO $db, array $statements): array
{
    $db->beginTransaction();
    $results = runStatements($db, $statements, 'query');
    $db->commit();
    return $results;
}

function runWithWait(PDO $db, array $statements): array
{
    [$sleep, $last] = array_splice($statements, -2);
    $results = runStatements($db, $statements, 'query');
    usleep($sleep[1][0]);
    return [...$results, ...runStatements($db, [$last], 'query')];
}

function executeMany(PDO $db, string $sql, array $rows): array
{
    $db->beginTransaction();
    $statement = $db->prepare($sql);
    foreach ($rows as $row) {
        $statement->execute($row);
    }
    $db->commit();
    return [];
}

function copyIn(PDO $db, string $table, array $rows): array
{
    $db->pgsqlCopyFromArray($table, array_map(fn(array $row) => implode("\t", $row), $rows));
    return [];
}

function doctrine(array $spec, array $statements): array
{
    require_once '/usr/share/php/Doctrine/DBAL/autoload.php';
    $db = \Doctrine\DBAL\DriverManager::getConnection(
        ['driver' => 'pdo_pgsql', 'driverOptions' => getPdoOptions($spec)] + $spec['options']
    );
    $results = array_map(fn(array $statement) => $db->fetchAllAssociative($statement[0], $statement[1]), $statements);
    $db->close();
    return $results;
}

function illuminate(array $spec, array $statements): array
{
    require_once '/usr/share/php/Illuminate/Database/autoload.php';
    $factory = new \Illuminate\Database\Connectors\ConnectionFactory(new \Illuminate\Container\Container());
    $login = ['database' => $spec['options']['dbname'], 'username' => $spec['options']['user']];
    // Laravel sends a SET for each of these at every connect.
    $login += ['charset' => 'utf8', 'schema' => 'public', 'timezone' => 'UTC'];
    $db = $factory->make(['driver' => 'pgsql', 'options' => getPdoOptions($spec)] + $login + $spec['options']);
    $results = array_map(fn(array $statement) => $db->select($statement[0], $statement[1]), $statements);
    $db->disconnect();
    return $results;
}

function runWithPgsqlFunctions(array $spec, array $statements): array
{
    $db = pg_pconnect($spec['dsn']);
    $results = [];
    foreach ($statements as [$sql, $parameters]) {
        $results[] = pg_fetch_all(pg_query_params($db, $sql, $parameters));
    }
    pg_close($db);
    return $results;
}

function runRequest(array $spec, array $statements): array
{
    $style = $spec['style'];
    if ($style === 'pgsql') {
        return runWithPgsqlFunctions($spec, $statements);
    }
    if ($style === 'doctrine' || $style === 'illuminate') {
        return ("Bench\\$style")($spec, $statements);
    }
    $db = new PDO($spec['dsn'], null, null, getPdoOptions($spec));
    return match ($style) {
        'transaction' => runTransaction($db, $statements),
        'waiting' => runWithWait($db, $statements),
        'executemany' => executeMany($db, $statements[0][0], $statements[0][1]),
        'copy_in' => copyIn($db, $statements[0][0], $statements[0][1]),
        'copy_out' => [$db->pgsqlCopyToArray("({$statements[0][0]})")],
        default => runStatements($db, $statements, $style),
    };
}

/** Runs request number $n, and checks how many rows came back. */
function runCheckedRequest(array $spec, int $n): array
{
    $index = $n % count($spec['requests']);
    $statements = $spec['requests'][$index];
    if ($spec['unique']) {
        $statements[0][0] = str_replace('{n}', (string) $n, $statements[0][0]);
    }
    $results = runRequest($spec, $statements);
    $rows = 0;
    foreach ($results as $result) {
        $rows += count($result);
    }
    $expected = $spec['row_counts'][$index];
    if ($rows !== $expected) {
        throw new \UnexpectedValueException("request $index returned $rows rows, expected $expected");
    }
    return $results;
}

/** The first request's rows, with each value in PostgreSQL's text format. */
function fetchResultText(array $spec): string
{
    $formatValue = fn(mixed $value) => match (true) {
        is_bool($value) => $value ? 't' : 'f',
        is_resource($value) => '\x' . bin2hex(stream_get_contents($value)),
        default => (string) $value,
    };
    $lines = '';
    foreach (runCheckedRequest($spec, 0) as $result) {
        foreach ($result as $key => $row) {
            $row = match ($spec['style']) {
                'both', 'foreach' => array_filter($row, 'is_int', ARRAY_FILTER_USE_KEY),
                'key_pair' => [$key, $row],
                'copy_out' => [rtrim($row, "\n")],
                default => (array) $row,
            };
            $lines .= implode("\t", array_map($formatValue, $row)) . "\n";
        }
    }
    return $lines;
}
