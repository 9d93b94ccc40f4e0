"""The one HTTP client and retry policy, for model hubs, media URLs and endpoints.

httpx is slow to import, so import this module where the network is first needed.
"""

import datetime
import email.utils
import math
import os
import re
import ssl
import time
import urllib.request
from dataclasses import dataclass
from typing import Any

import certifi
import httpx
import socksio
import tenacity
import truststore

from qwenlet.core.errors import Error
from qwenlet.core.parallel import raise_if_cancelled
from qwenlet.core.report import notice

PROXY_SCHEMES = ("http", "https", "socks5", "socks5h")
FIRST_WAIT_SECONDS = 0.5
LONGEST_BACKOFF_SECONDS = 30
SILENT_WAIT_SECONDS = 3  # a longer wait is announced
SLEEP_SLICE_SECONDS = 0.25


class NetworkSettingError(Error):
    """A proxy or certificate variable in the environment cannot be used."""


@dataclass(frozen=True)
class RetryPolicy:
    """How long to keep trying. Without `Retry-After`, the waits begin at half a second and double."""

    attempts: int = 6  # in all, while the server answers that it is busy
    connection_attempts: int = 3  # in all, while it does not answer
    longest_wait_seconds: float = 300  # a server that asks for more is given up on at once


PATIENT = RetryPolicy()


class _Client(httpx.Client):
    def send(self, request: httpx.Request, **options: Any) -> httpx.Response:
        try:
            return super().send(request, **options)
        except socksio.SOCKSError as error:  # httpx lets this one through
            raise httpx.ProxyError(f"the proxy does not speak SOCKS5: {error}", request=request) from error


def http_client(**options: Any) -> httpx.Client:
    """Returns an `httpx.Client` with these options, which uses the system's certificates and proxies."""
    _check_proxies()
    try:
        return _Client(verify=_trusted_certificates(), **options)
    except (ValueError, httpx.InvalidURL) as error:
        if not urllib.request.getproxies():
            raise
        raise NetworkSettingError(
            "The address of the server or of a proxy cannot be read. Check it, and HTTPS_PROXY, HTTP_PROXY, "
            "ALL_PROXY and NO_PROXY."
        ) from error


def _check_proxies() -> None:
    proxies = urllib.request.getproxies()
    if proxies.get("no") == "*":
        return
    for kind in ("http", "https", "all"):
        scheme, separator, _ = proxies.get(kind, "").partition("://")
        if separator and scheme.lower() not in PROXY_SCHEMES:
            raise NetworkSettingError(
                f"{kind.upper()}_PROXY begins with {scheme}://, which cannot be used. "
                "Write socks5://, socks5h://, http:// or https://."
            )


def _trusted_certificates() -> ssl.SSLContext:
    """Those that SSL_CERT_FILE or SSL_CERT_DIR names, or else the system's and certifi's."""
    for variable in ("SSL_CERT_FILE", "SSL_CERT_DIR"):
        if os.environ.get(variable):
            try:
                return httpx.create_ssl_context()
            except OSError as error:
                raise NetworkSettingError(
                    f"{variable} names {os.environ[variable]}, which holds no certificates that can be read. "
                    "Correct it, or unset it to use the system's."
                ) from error
    context = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(certifi.where())  # a small container may have no store of its own
    return context


def is_busy(response: httpx.Response) -> bool:
    """Whether the same request may succeed later."""
    if response.status_code == httpx.codes.NOT_IMPLEMENTED:
        return False
    return response.status_code in (408, 429) or response.is_server_error


def is_untrusted(error: BaseException | None) -> bool:
    """Whether a connection failed on the server's certificate, which trying again does not change."""
    while error:
        if isinstance(error, ssl.SSLCertVerificationError):
            return True
        error = error.__cause__ or error.__context__
    return False


def asked_wait(response: httpx.Response) -> float | None:
    """The seconds that a response asks the client to wait: by `Retry-After`, or by the Hub's `RateLimit`."""
    value = response.headers.get("Retry-After", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", value):
        return float(value)
    try:
        moment = email.utils.parsedate_to_datetime(value)
    except (ValueError, OverflowError):
        exhausted = re.search(r"\br=0\s*;\s*t=([0-9]+)", response.headers.get("RateLimit", ""))
        return float(exhausted[1]) if exhausted else None
    moment = moment.replace(tzinfo=moment.tzinfo or datetime.UTC)
    return max(0.0, moment.timestamp() - time.time())


def send(
    client: httpx.Client, request: httpx.Request, policy: RetryPolicy = PATIENT, stream: bool = False
) -> httpx.Response:
    """Sends a request, and again while the server is busy or the connection fails.

    Returns the last response whatever its status, or raises the last `httpx.TransportError`. With `stream`, the
    caller closes the response.
    """

    def is_hopeless(state: tenacity.RetryCallState) -> bool:
        attempts = policy.attempts if _response_of(state) else policy.connection_attempts
        return state.attempt_number >= attempts or _next_wait(state) > policy.longest_wait_seconds

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_is_passing) | tenacity.retry_if_result(is_busy),
        wait=_next_wait,
        stop=is_hopeless,
        before_sleep=_before_waiting,
        sleep=_sleep,
        retry_error_callback=lambda state: state.outcome and state.outcome.result(),
    )
    return retrying(client.send, request, stream=stream)


def _is_passing(error: BaseException) -> bool:
    if isinstance(error, httpx.UnsupportedProtocol | httpx.LocalProtocolError):
        return False
    return isinstance(error, httpx.TransportError) and not is_untrusted(error)


def _response_of(state: tenacity.RetryCallState) -> httpx.Response | None:
    if state.outcome is None or state.outcome.failed:
        return None
    response: httpx.Response = state.outcome.result()
    return response


def _next_wait(state: tenacity.RetryCallState) -> float:
    response = _response_of(state)
    asked = asked_wait(response) if response else None
    if asked is not None:
        return asked
    return tenacity.wait_exponential(FIRST_WAIT_SECONDS, LONGEST_BACKOFF_SECONDS)(state)


def _before_waiting(state: tenacity.RetryCallState) -> None:
    response = _response_of(state)
    if not response:
        return
    response.close()
    seconds = _next_wait(state)
    if seconds > SILENT_WAIT_SECONDS:
        notice("%s answered %d. Trying again in %.0f seconds.", response.url.host, response.status_code, seconds)


def _sleep(seconds: float) -> None:
    """Sleeps in slices, so that work whose client has left stops waiting."""
    num_slices = math.ceil(seconds / SLEEP_SLICE_SECONDS)
    for _ in range(num_slices):
        raise_if_cancelled()
        time.sleep(seconds / num_slices)
