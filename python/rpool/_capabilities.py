"""psycopg's feature tests. For it they depend on libpq's version; for rpool they are constant."""

from .errors import NotSupportedError


class Capabilities:
    """With `check=True`, a missing feature raises `NotSupportedError`."""

    def _report_supported(self, check: bool = False) -> bool:
        return True

    has_cancel_safe = _report_supported
    has_full_protocol_version = _report_supported
    has_hostaddr = _report_supported
    has_pipeline = _report_supported
    has_send_close_prepared = _report_supported
    has_stream_chunked = _report_supported
    has_used_gssapi = _report_supported

    def has_encrypt_password(self, check: bool = False) -> bool:
        return _report_missing("pq.PGconn.encrypt_password()", check)

    def has_set_trace_flags(self, check: bool = False) -> bool:
        return _report_missing("PGconn.set_trace_flags()", check)


def _report_missing(feature: str, check: bool) -> bool:
    if check:
        raise NotSupportedError(f"the feature '{feature}' is not available: rpool has no libpq")
    return False


capabilities = Capabilities()
