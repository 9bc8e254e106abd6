"""The Django database backend: `ENGINE = "rpool.django"`."""
