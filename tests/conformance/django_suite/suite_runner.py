"""Django's runner, which also writes each test's outcome to $SUITE_REPORT."""

import json
import os
import unittest
from pathlib import Path

from django.test.runner import DiscoverRunner


class Result(unittest.TextTestResult):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.passed = []

    def addSuccess(self, test):
        super().addSuccess(test)
        self.passed.append(test.id())


class Runner(DiscoverRunner):
    def get_resultclass(self):
        return Result

    def suite_result(self, suite, result, **kwargs):
        outcomes = {test.id(): "skipped" for test, _ in result.skipped + result.expectedFailures}
        outcomes |= {test.id(): "passed" for test in result.unexpectedSuccesses}
        outcomes |= dict.fromkeys(result.passed, "passed")
        for test, traceback in result.failures + result.errors:
            outcomes[getattr(test, "test_case", test).id()] = traceback
        Path(os.environ["SUITE_REPORT"]).write_text(json.dumps(outcomes))
        return super().suite_result(suite, result, **kwargs)
