"""Laravel's and Symfony's queue workers, and Symfony's sessions, beside a site on a small pool."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

from support import php
from support.fpm import Fpm
from support.postgres import Cluster
from support.wait import wait_until

WORKERS = Path(__file__).with_name("workers")
WORKER_COUNT = 2
SCHEMA = """
    create table result (time_zone text);
    create table jobs (id bigserial primary key, queue text, payload text, attempts int,
        reserved_at int, available_at int, created_at int);
    create table messenger_messages (id bigserial primary key, body text, headers text,
        queue_name text, created_at timestamp(0), available_at timestamp(0),
        delivered_at timestamp(0));
    create table sessions (sess_id text primary key, sess_data bytea, sess_lifetime int,
        sess_time int)
"""
CONNECT = """
    require 'Doctrine/DBAL/autoload.php';
    $options = ['url' => getenv('DATABASE_URL')];
    $connect = fn() => Doctrine\\DBAL\\DriverManager::getConnection($options);
"""
SITE = CONNECT + "echo $connect()->fetchOne('select 1');"
SESSION_PAGE = f"""{CONNECT}
    require 'Symfony/Component/HttpFoundation/autoload.php';
    use Symfony\\Component\\HttpFoundation\\Session\\Storage\\Handler\\PdoSessionHandler;
    session_set_save_handler(new PdoSessionHandler($connect()->getNativeConnection()));
    session_start();
    $_SESSION['value'] = $connect()->fetchOne('select 1 from pg_sleep(0.005)');
    echo $_SESSION['value'];
"""


class Application(ExitStack):
    def __init__(self, keeper, directory):
        super().__init__()
        self.keeper, self.directory = keeper, directory
        self.cluster = self.enter_context(Cluster())
        self.cluster.run_sql(SCHEMA)
        for name in ("app", "bootstrap/cache", "config"):
            (directory / name).mkdir(parents=True)
        (directory / "config/app.php").write_text("<?php return [];")
        url = self.cluster.url().partition("?")[0]
        self.env = {"DATABASE_URL": url, "APP_DIRECTORY": str(directory)}
        ini = {"rpool.replace_pgsql": 1, "rpool.keeper": keeper.socket}
        ini |= {"rpool.max_size": WORKER_COUNT, "include_path": "/usr/share/php"}
        ini |= {"error_reporting": "E_ALL & ~E_DEPRECATED"}
        self.options = {"ini": ini, "extensions": ["ctype", "mbstring", "tokenizer"]}

    def start_site(self, worker_count=2):
        return self.enter_context(Fpm(worker_count, env=self.env, **self.options))

    def start_worker(self, script, *arguments, **env):
        command = php.build_command(script, *arguments, **self.options)
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        worker = self.enter_context(
            subprocess.Popen(command, env=os.environ | self.env | env, **output)
        )
        self.callback(worker.kill)
        return worker

    def run_job(self, script):
        """Dispatch a job, and wait until a worker has run it with its own time zone."""
        count_sql = "select count(*) from result where time_zone = 'Asia/Tokyo'"
        pending_sql = "select 1 from jobs union all select 1 from messenger_messages"
        count = self.cluster.fetch_scalar(count_sql)
        php.run(script, "dispatch", env=self.env, **self.options)
        wait_until(lambda: self.cluster.fetch_scalar(count_sql) == count + 1)
        wait_until(lambda: not self.cluster.run_sql(pending_sql))

    def get_stats(self):
        (stats,) = self.keeper.stats() or [{}]
        return stats


@pytest.fixture
def application(keeper, tmp_path):
    with Application(keeper, tmp_path) as application:
        yield application


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("laravel.php", ["queue:work", "--sleep=0.1", "--quiet"]), ("messenger.php", ["consume"])],
)
def test_idle_workers_leave_the_pool_to_the_site_and_survive_a_restart(
    application, name, arguments
):
    script, site = WORKERS / name, application.start_site()
    workers = [application.start_worker(script, *arguments) for _ in range(WORKER_COUNT)]
    wait_until(lambda: application.get_stats().get("borrowed") == WORKER_COUNT)
    assert site.request_json(SITE) == 1
    for _ in range(3):
        application.run_job(script)
        assert site.request_json(SITE) == 1

    (application.directory / "pause").touch()
    wait_until(lambda: len(list(application.directory.glob("paused-*"))) == WORKER_COUNT)
    wait_until(lambda: application.get_stats()["pinned"] == 0)
    application.cluster.restart("fast")
    (application.directory / "pause").unlink()
    application.run_job(script)
    assert application.get_stats()["timeouts"] == 0
    for worker in workers:
        assert worker.poll() is None
        worker.kill()
        assert worker.stdout.read() == ""


def test_listening_worker_keeps_its_backend(application):
    application.start_worker(WORKERS / "messenger.php", "consume", USE_NOTIFY="1")
    wait_until(lambda: application.get_stats().get("pinned_listen") == 1)
    assert application.start_site().request_json(SITE) == 1


def test_session_handler_and_dbal_share_a_small_pool(application):
    application.options["ini"]["rpool.max_size"] = 4
    site = application.start_site(32)
    assert site.request_json(SESSION_PAGE) == 1
    with ThreadPoolExecutor(32) as clients:
        assert list(clients.map(lambda _: site.request_json(SESSION_PAGE), range(200))) == [1] * 200
    wait_until(lambda: application.cluster.fetch_scalar("select count(*) from sessions") == 201)
