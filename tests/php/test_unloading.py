"""A module that `dl()` loaded is shut down with its request, while PDO and ext/pgsql stay."""

import re
import subprocess

SCRIPT = """
    dl('rpool.so');
    $db = new PDO(getenv('STOCK_DSN'));
    $rows = $db->query('values (1), (2)', PDO::FETCH_COLUMN, 0);
    echo $db->getAttribute(PDO::ATTR_DRIVER_NAME), $rows->fetch(), $rows->fetchAll()[0];
    echo pg_escape_identifier(pg_connect(getenv('CONNINFO')), 'a'), "\\n";
"""


def test_stock_handlers_are_restored_at_shutdown(php, environment, database):
    command = php.build_command(SCRIPT, extensions=["pgsql"], rpool=False)
    # Extensions are looked up in extension_dir, and `dl()` accepts no other directory.
    stock_directory = php.run("echo ini_get('extension_dir');", rpool=False).stdout
    command = [
        re.sub(r"^extension=(.*)", rf"extension={stock_directory}/\1.so", part) for part in command
    ]
    command[1:1] = ["--repeat", "3", "-d", f"extension_dir={php.extension.parent}"]
    env = environment | {"CONNINFO": database.plain_dsn()}
    output = subprocess.check_output(command, env=env, text=True, timeout=60)
    assert output.splitlines()[1::2] == ['pgsql12"a"'] * 3
