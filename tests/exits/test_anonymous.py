import socket
import ssl
import threading
from contextlib import suppress

import pytest
import trio

from tunnel.demo.pki import Authority
from tunnel.exits import limits
from tunnel.exits.anonymous import ask_anonymously

TLS_VERSIONS = [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3]


@pytest.fixture
def context(tmp_path):
    authority = Authority(tmp_path)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*authority.issue("service"))
    context.load_verify_locations(authority.certificate)
    return context


def verdict_on(answer, context=None):
    ours, theirs = socket.socketpair()

    def serve():
        with suppress(OSError), theirs:
            sock = context.wrap_socket(theirs, server_side=True) if context else theirs
            with sock:
                sock.recv(4096)
                sock.sendall(answer)

    server = threading.Thread(target=serve)
    server.start()
    verdict = trio.run(ask_anonymously, ours, "kubelet")
    server.join()
    assert ours.fileno() == -1
    return verdict


def status(code):
    return b"HTTP/1.1 %d Status\r\nContent-Length: 0\r\n\r\n" % code


@pytest.mark.parametrize("code", [200, 302, 400, 401, 403, 404, 500])
def test_only_401_and_403_count_as_refusals(context, code):
    verdict = verdict_on(status(code), context)
    assert verdict.guarded == (code in (401, 403))
    assert verdict.evidence.endswith(f"GET /pods with {code}")


@pytest.mark.parametrize("version", TLS_VERSIONS)
@pytest.mark.parametrize("mode", [ssl.CERT_REQUIRED, ssl.CERT_OPTIONAL])
def test_certificate_guards_only_if_it_is_required(context, version, mode):
    context.maximum_version, context.verify_mode = version, mode
    assert verdict_on(status(200), context).guarded == (mode == ssl.CERT_REQUIRED)


def test_handshake_that_fails_for_another_reason_is_no_refusal(context):
    context.maximum_version = ssl.TLSVersion.TLSv1_2
    context.set_ciphers("ECDHE-RSA-AES128-GCM-SHA256")  # the certificate's key is not RSA
    verdict = verdict_on(status(401), context)
    assert not verdict.guarded
    assert "HANDSHAKE_FAILURE" in verdict.evidence


@pytest.mark.parametrize("answer", [status(401), b""])
def test_service_without_tls_is_unguarded(answer):
    assert not verdict_on(answer).guarded


@pytest.mark.parametrize("answer", [b"", b"401\r\n\r\n", b"HTTP/1.1 401"])
def test_tls_service_without_http_is_unguarded(context, answer):
    assert not verdict_on(answer, context).guarded


async def test_silent_service_is_unguarded(autojump_clock):
    ours, theirs = socket.socketpair()
    with theirs:
        assert not (await ask_anonymously(ours, "etcd-peer")).guarded
    assert trio.current_time() == limits.CHECK_TIMEOUT
