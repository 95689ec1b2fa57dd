"""`tunnel bench` as typed, against a real agent and a real etcd."""

import http.server
import json
import signal
import ssl
import threading

import pytest

from tests.lab.etcd import start_cluster
from tests.lab.lab import Lab
from tunnel.bench.etcd import KEY_PREFIX
from tunnel.cli import bench as bench_command
from tunnel.cli.main import main
from tunnel.demo.daemons import TUNNEL
from tunnel.demo.pki import Authority

pytestmark = pytest.mark.lab
BRIEFLY = ("--duration", "0.5", "--rate", "40", "--connections", "2", "--timeout", "30")


@pytest.fixture
def bench(monkeypatch, capsys, tmp_path):
    """Runs the command in this process, and returns its status, output and complaints."""
    monkeypatch.setenv("TUNNEL_STATE", str(tmp_path))
    monkeypatch.setattr(bench_command, "_stop_on_signals", lambda _: None)

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["tunnel", "bench", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code, *capsys.readouterr()

    return run


def test_a_node_is_measured_with_no_set_up(loopback, bench, tmp_path):
    relay = loopback.lab.relay(loopback)
    relay.join(loopback, name="b", role="worker")
    relay.invite("absent")
    state = ("--state", relay.state)

    status, output, _ = bench("B", *BRIEFLY, *state, "--json", "--bulk", "--duration", "2")
    report = json.loads(output)
    assert (status, report["requests"], report["errors"], report["rate"]) == (0, 80, 0, 40)
    assert list(report["latency_ms"]) == ["p50", "p90", "p99", "p99.9", "max"]
    assert 0 < report["bulk"]["bytes"] <= relay.node("b")["bytes_sent"]

    plot = tmp_path / "latency.PNG"
    status, output, complaint = bench(
        "b", *BRIEFLY, *state, "--compare", "b", "--plot", plot, "--max-p99", "0.001"
    )
    assert status == 1 and "over --max-p99" in complaint
    assert "ratio" in output and "etcd election" in output
    assert plot.read_bytes().startswith(b"\x89PNG")

    for name in ("absent", "unheard-of"):
        status, output, complaint = bench(name, *state)
        assert (status, output, complaint.count("\n")) == (1, "", 1) and name in complaint


@pytest.fixture(params=["3.4", "3.5"])
def etcd(request, loopback):
    authority = Authority(loopback.lab.folder / "pki")
    (member,) = start_cluster(
        [loopback],
        {loopback.name: "https://127.0.0.1:2380"},
        *("--heartbeat-interval=20", "--election-timeout=200"),
        version=request.param,
        authority=authority,
    )
    certificate, key = authority.issue("client")
    member.flags = ("--cacert", authority.certificate, "--cert", certificate, "--key", key)
    return member


def test_etcd_gets_real_puts_and_reads_and_is_left_as_it_was(etcd, bench):
    etcd.put(KEY_PREFIX + "another run", "kept")
    status, output, _ = bench(etcd.url, *etcd.flags, *BRIEFLY, "--json", "--bulk")
    report = json.loads(output)
    assert (status, report["kind"], report["requests"], report["errors"]) == (0, "etcd", 20, 0)
    assert set(report["operations"]) == {"put", "read"} and report["bulk"]["bytes"]
    assert etcd.metric("etcd_mvcc_put_total") >= 10
    assert etcd.count(KEY_PREFIX) == 1

    status, _, complaint = bench(etcd.url, *etcd.flags[:2])
    assert status == 1 and "--cert" in complaint

    status, _, complaint = bench(etcd.url, *etcd.flags, "--size", 1 << 20)
    assert status == 2 and "history" in complaint

    endless = etcd.host.start(*TUNNEL, "bench", etcd.url, *etcd.flags, "--duration", "2m")
    endless.wait_for(lambda: etcd.count(KEY_PREFIX) > 16, "its keys")
    endless.signal(signal.SIGINT)
    assert endless.wait() == 130 and "p99" in endless.log()
    assert etcd.count(KEY_PREFIX) == 1


class Kubelet(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.server.paths.append(self.path)
        healthy = self.server.paths.count("/healthz") <= 10
        status = 404 if self.path != "/healthz" else 200 if healthy else 500
        self.send_response(status if self.headers["Authorization"] == "Bearer s3cret" else 401)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


def test_a_kubelet_s_failed_health_checks_are_counted(bench, tmp_path):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*Authority(tmp_path / "pki").issue("kubelet"))
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbfs3cret\r\n")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Kubelet) as server:
        server.paths, server.socket = [], context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url, token = f"https://127.0.0.1:{server.server_port}", ("--token-file", tmp_path / "token")
        status, output, complaint = bench(url, *BRIEFLY, *token, "--insecure", "--json")
        failures = server.paths.count("/healthz") - 10
        untrusted, anonymous = bench(url, *token), bench(url, "--insecure")
        server.shutdown()
    report = json.loads(output)
    assert (status, report["kind"], report["requests"]) == (1, "kubelet", 20)
    assert report["error_causes"] == {"HTTP 500": failures}
    assert f"{failures} of 20 requests" in complaint
    assert untrusted[0] == 1 and "certificate verify failed" in untrusted[2]
    assert anonymous[0] == 1 and "HTTP 401" in anonymous[2]


@pytest.fixture(scope="module")
def empty_host():
    with Lab() as lab:
        yield lab.loopback()


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        *((f"b --rate {rate}", 2, "--rate") for rate in ("0", "-5", "nan", "inf", "1e9", "fast")),
        ("b --duration 0", 2, "--duration"),
        ("b --duration 2d", 2, "over the limit"),
        ("b --connections 0", 2, "--connections"),
        ("b --size 99999999", 2, "--size"),
        ("b --plot out.txt", 2, "image type"),
        ("b --plot missing/out.png", 2, "no directory"),
        ("b", 1, "no tunnel process is running"),
        ("127.0.0.1:1", 2, "https://HOST:PORT"),
        ("ftp://127.0.0.1:1", 2, "https://HOST:PORT"),
        ("http://127.0.0.1:99999", 2, "https://HOST:PORT"),
        ("http://me:secret@127.0.0.1:1", 2, "password"),
        ("http://127.0.0.1:1/v3", 2, "has a path"),
        ("http://127.0.0.1:1/healthz --bulk", 2, "in bulk"),
        ("http://127.0.0.1:1 --token-file /dev/null", 2, "in the clear"),
        ("https://127.0.0.1:1 --cacert /dev/null", 2, "no PEM certificate"),
        ("https://127.0.0.1:1 --cert /dev/null", 2, "unencrypted key"),
        ("https://127.0.0.1:1 --key /dev/null", 2, "needs --cert"),
        ("http://127.0.0.1:1", 1, "refused"),
    ],
)
def test_a_mistake_gets_one_clear_line(bench, empty_host, arguments, status, words):
    with empty_host.inside():
        got, output, complaint = bench(*arguments.split())
    assert (got, output, complaint.count("\n")) == (status, "", 1)
    assert words in complaint and "secret" not in complaint
