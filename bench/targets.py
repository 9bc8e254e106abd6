"""Benchmark targets, which run a workload in a worker, through nginx, or in a new process.

Each is a context manager with `run(seconds) -> Sample` and `fetch_result_text() -> str`, the first
request's rows as text. Workers also check the row count of every timed request.
"""

import json
import os
import subprocess
import sys
import time
import urllib.request
from contextlib import ExitStack
from dataclasses import dataclass

from support.fpm import Fpm
from support.nginx import Nginx
from support.process import get_peak_rss_megabytes
from support.service import LOOPBACK, Service, allocate_port

from . import DIRECTORY


@dataclass
class Sample:
    requests: int
    seconds: float
    p99: float | None = None
    cpu_seconds: float = 0.0


class BenchmarkTarget(ExitStack):
    def get_peak_memory(self):
        return None


class WorkerTarget(BenchmarkTarget):
    """A process that reads a duration or "result" on each line, and replies in JSON."""

    def __init__(self, command):
        super().__init__()
        self.process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"PYTHONPATH": str(DIRECTORY.parent)},
        )
        self.enter_context(self.process)
        self.callback(self.process.kill)

    def _send_command(self, line):
        print(line, file=self.process.stdin, flush=True)
        reply = self.process.stdout.readline()
        if not reply:
            raise RuntimeError(f"the worker exited with {self.process.wait()}")
        return json.loads(reply)

    def run(self, seconds):
        return Sample(**self._send_command(seconds))

    def fetch_result_text(self):
        return self._send_command("result")

    def get_peak_memory(self):
        return int(get_peak_rss_megabytes(self.process.pid) * 2**20)


class NewProcessTarget(BenchmarkTarget):
    """Starts a worker for each request."""

    def __init__(self, command):
        super().__init__()
        self.command = command

    def run(self, seconds):
        start, requests = time.perf_counter(), 0
        while not requests or time.perf_counter() - start < seconds:
            self.fetch_result_text()
            requests += 1
        return Sample(requests, time.perf_counter() - start)

    def fetch_result_text(self):
        env = os.environ | {"PYTHONPATH": str(DIRECTORY.parent)}
        return json.loads(subprocess.check_output(self.command, input=b"result\n", env=env))


class WebTarget(BenchmarkTarget):
    """wrk keeps every worker busy. A subclass sets `url` and `read_log`."""

    def __init__(self, workers, pooler):
        super().__init__()
        self.workers = workers
        if pooler:
            self.enter_context(pooler)

    def run(self, seconds):
        command = ["wrk", "-t1", f"-c{self.workers}", f"-d{max(1, round(seconds))}s"]
        command += ["--timeout", "30s", "--script", DIRECTORY / "report.lua", self.url]
        report = json.loads(subprocess.check_output(command).splitlines()[-1])
        if failed := report.pop("failed"):
            raise RuntimeError(f"{failed} requests failed:\n{self.read_log()[-2000:]}")
        # Drain the requests that wrk left in flight, so that they do not slow the next target.
        self.fetch_result_text()
        return Sample(**report) if report["requests"] else self.run(seconds + 2)

    def fetch_result_text(self):
        with urllib.request.urlopen(f"{self.url}?result") as response:
            return response.read().decode()


class FpmTarget(WebTarget):
    def __init__(self, spec, workers, pooler=None, **php_options):
        super().__init__(workers, pooler)
        # As PHP source the workload stays in OPcache, like an application's own constants.
        compiled = spec.with_suffix(".php")
        export = "echo '<?php return ', var_export(json_decode(fgets(STDIN), true), true), ';';"
        compiled.write_bytes(
            subprocess.check_output(["php", "-n", "-r", export], input=spec.read_bytes())
        )
        php_options["ini"] |= {"opcache.file_update_protection": 0}
        fpm = self.enter_context(Fpm(workers, env={"SPEC": compiled}, **php_options))
        self.url = self.enter_context(Nginx(fpm, DIRECTORY / "php")).url + "/page.php"
        self.read_log = fpm.read_log


class Gunicorn(Service):
    def __init__(self, spec, workers):
        super().__init__({"PYTHONPATH": DIRECTORY.parent, "SPEC": spec})
        self.address, self.workers = f"{LOOPBACK}:{allocate_port()}", workers

    def build_command(self):
        options = [
            "--preload",
            "--no-control-socket",
            "--bind",
            self.address,
            "--workers",
            self.workers,
        ]
        return [sys.executable, "-m", "gunicorn", *options, "bench.workers.wsgi:serve_request"]

    def is_ready(self):
        return self.read_log().count("Booting worker") >= self.workers


class GunicornTarget(WebTarget):
    def __init__(self, spec, workers, pooler):
        super().__init__(workers, pooler)
        gunicorn = self.enter_context(Gunicorn(spec, workers))
        self.url, self.read_log = f"http://{gunicorn.address}/", gunicorn.read_log
