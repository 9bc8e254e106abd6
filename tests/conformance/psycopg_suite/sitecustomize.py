"""Replaces psycopg in the suite's interpreter, and in those that its tests start."""

import os

if os.environ["RPOOL_SUITE_DRIVER"] == "rpool":
    import rpool

    rpool.replace_psycopg()
