"""Downloads from inside a company's network, with every party on loopback."""

import os
import select
import socket
import socketserver
import ssl
import struct
import subprocess
import sys
import threading

import pytest
from helpers import need
from mock_hub import WEIGHTS, mock_hub

import qwenlet
from qwenlet.hub.locate import locate


class Socks5(socketserver.BaseRequestHandler):
    """RFC 1928, with no authentication, for the one address that the server is told of."""

    def handle(self):
        client = self.request
        client.recv(257)
        client.sendall(self.server.greeting)
        request = client.recv(10)
        if request != b"\x05\x01\x00\x01" + socket.inet_aton("127.0.0.1") + struct.pack(">H", self.server.hub_port):
            return
        self.server.num_relayed += 1
        with socket.create_connection(("127.0.0.1", self.server.hub_port)) as hub:
            client.sendall(b"\x05\x00\x00\x01" + bytes(6))
            while True:
                ready = select.select([client, hub], [], [])[0][0]
                data = ready.recv(1 << 16)
                if not data:
                    return
                (hub if ready is client else client).sendall(data)


@pytest.fixture(autouse=True)
def plain_network(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name.startswith("SSL_CERT_"):
            monkeypatch.delenv(name)


@pytest.fixture
def socks(hub):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Socks5) as server:
        vars(server).update(hub_port=hub.server_port, num_relayed=0, greeting=b"\x05\x00", daemon_threads=True)
        server.address = f"127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("variable, scheme", [("ALL_PROXY", "socks5"), ("http_proxy", "socks5h")])
def test_a_socks_proxy_carries_every_request(hub, socks, monkeypatch, variable, scheme):
    monkeypatch.setenv(variable, f"{scheme}://{socks.address}")
    assert locate("4b").read_bytes() == WEIGHTS
    assert socks.num_relayed == len(hub.log) == 3


@pytest.mark.parametrize(
    "address, message",
    [
        ("socks4://me:secret@{}", r"ALL_PROXY begins with socks4://.* Write socks5://"),
        ("socks5://me:secret@127.0.0.1:port", "cannot be read.*ALL_PROXY"),
        ("socks5://{}", "does not speak SOCKS5"),
    ],
)
def test_a_proxy_that_cannot_be_used_is_named(socks, monkeypatch, address, message):
    socks.greeting = b"HTTP/1.1 400 Bad Request\r\n\r\n"
    monkeypatch.setenv("ALL_PROXY", address.format(socks.address))
    with pytest.raises(qwenlet.Error, match=message) as raised:
        locate("4b")
    assert "secret" not in str(raised.value)


@pytest.fixture
def company_certificate(hub, tmp_path, monkeypatch):
    """The hub is behind a certificate that no public authority has signed."""
    need("openssl")
    certificate = tmp_path / "company.pem"
    key = tmp_path / "key.pem"
    command = "openssl req -x509 -nodes -days 2 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -subj /CN=company"
    files = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
    subprocess.run([*command.split(), *files], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with mock_hub(tls) as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        yield certificate


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the store is not a file")
def test_the_system_s_certificates_are_trusted_and_no_others(company_certificate, slept, monkeypatch):
    with pytest.raises(qwenlet.Error, match=r"CERTIFICATE_VERIFY_FAILED.*system's store"):
        locate("4b")
    assert slept == []
    # OpenSSL loads the system's store in this call.
    monkeypatch.setattr(
        ssl.SSLContext, "set_default_verify_paths", lambda context: context.load_verify_locations(company_certificate)
    )
    assert locate("4b").read_bytes() == WEIGHTS


def test_ssl_cert_file_names_the_certificates(company_certificate, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", f"{company_certificate}.absent")
    with pytest.raises(qwenlet.Error, match=r"SSL_CERT_FILE names .*absent"):
        locate("4b")
    monkeypatch.setenv("SSL_CERT_FILE", str(company_certificate))
    assert locate("4b").read_bytes() == WEIGHTS
