"""Settings for Django's own tests. `test_django.py` runs them in a process of their own."""

import json
import os

DATABASES = json.loads(os.environ["SUITE_DATABASES"])
DEFAULT_AUTO_FIELD = "django.db.models.AutoField"
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
SECRET_KEY = "not secret"
TEST_RUNNER = "suite_runner.Runner"
USE_TZ = False
