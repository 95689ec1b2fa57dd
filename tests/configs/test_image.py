"""The Dockerfile, built and run with buildah on a host that has no network."""

import json
import os
from pathlib import Path

import psutil
import pytest

from tests.configs.base_image import lay_out_base, locked_wheels
from tests.lab import programs
from tests.lab.lab import Lab

pytestmark = pytest.mark.lab

BUILD_SECONDS = 240
USER = 65532
READ_ONLY_ROOT = """
mount --mkdir --bind -o ro "$1" root
mount --rbind /proc root/proc
mount --rbind /dev root/dev
mount --bind "$2" root/var/lib/tunnel
shift 2
exec chroot "$@"
"""


class Buildah:
    """Its storage and its mounts belong to one lab host, and vanish with it."""

    def __init__(self, host):
        self.host = host
        memory = host.folder / "storage"
        host.run("mount", "--mkdir", "-t", "tmpfs", "-o", "size=2g", "images", memory)
        storage = ["--root", memory / "root", "--runroot", memory / "run"]
        self.command = [programs.find("buildah"), *storage, "--storage-driver", "vfs"]
        self.policy = host.folder / "policy.json"
        self.policy.write_text('{"default": [{"type": "insecureAcceptAnything"}]}')
        # It runs itself again with an empty environment, so LD_LIBRARY_PATH is not enough.
        if libraries := list(programs.CACHE.glob("apt-buildah/**/lib/*-linux-gnu")):
            host.run("/sbin/ldconfig", "-X", "-C", host.folder / "ld.so.cache", *libraries)
            host.run("mount", "--bind", "ld.so.cache", "/etc/ld.so.cache")

    def __call__(self, verb, *arguments):
        policy = ["--signature-policy", self.policy] * (verb in ("from", "commit", "build"))
        argv = [*self.command, verb, *policy, *arguments]
        return self.host.run(*argv, timeout=BUILD_SECONDS).stdout.strip()

    def files_of(self, container):
        return Path(f"/proc/{self.host.pid}/root{self('mount', container)}")

    def run(self, state, *argv):
        """Run in the container, with the host's folder `state` as its volume."""
        volume = f"--volume={self._volume(state)}:/var/lib/tunnel"
        return self("run", "--isolation=chroot", "--cap-drop=all", volume, "container", "--", *argv)

    def start_read_only(self, state, *arguments):
        """Start the image's entry point, as its user, on a root that `buildah run` cannot give."""
        image = json.loads(self("inspect", "--type=image", "localhost/tunnel"))["OCIv1"]["config"]
        return self.host.start(
            *("unshare", "--mount", "sh", "-ec", READ_ONLY_ROOT, "sh", self("mount", "container")),
            *(self._volume(state), f"--userspec={image['User']}", "root", "/bin/env", "-i"),
            *(*image["Env"], *image["Entrypoint"], *arguments),
            name=state,
        )

    def _volume(self, state):
        folder = self.host.folder / state
        folder.mkdir(mode=0o700, exist_ok=True)
        os.chown(folder, USER, USER)
        return folder


@pytest.fixture(scope="module")
def buildah():
    with Lab() as lab:
        buildah = Buildah(lab.unplugged_host("builder"))
        if Path("/proc/self/uid_map").read_text().split()[2] == "1":
            pytest.skip("this user namespace has no user but root")
        base = buildah("from", "scratch")
        lay_out_base(buildah.files_of(base))
        buildah("config", "--env=PATH=/bin", base)
        buildah("config", "--env=PIP_NO_INDEX=1", "--env=PIP_FIND_LINKS=/index", base)
        buildah("commit", "--rm", base, "localhost/base")
        buildah(
            *("build", "--isolation=chroot", "--pull-never", "--build-arg=BASE=localhost/base"),
            *(f"--volume={locked_wheels()}:/index:ro", "--tag=localhost/tunnel", Path.cwd()),
        )
        buildah("from", "--pull-never", "--name=container", "localhost/tunnel")
        yield buildah


def test_the_image_carries_a_flow_as_an_ordinary_user_on_a_read_only_root(buildah):
    """One test, because a build is slow and tests are spread over processes."""
    host = buildah.host
    assert buildah.run("relay", "id", "-u") == str(USER)
    installed = {
        each.name for each in buildah.files_of("container").glob("opt/tunnel/lib/*/site-packages/*")
    }
    assert {"tunnel", "aioquic"} <= installed
    assert not installed & {"pytest", "mypy", "hatchling", "pip", "matplotlib"}

    relay = buildah.start_read_only("relay", "relay", "--public=127.0.0.1")
    relay.wait_for((host.folder / "relay/admin.sock").exists, "the admin socket")
    token = buildah.run("relay", "tunnel", "invite", "a", "--role=worker")
    service = host.listen(10250, "127.0.0.1")
    agent = buildah.start_read_only("agent", "agent", f"--join={token}")

    def online_node():
        [node] = json.loads(buildah.run("relay", "tunnel", "status", "--json"))["nodes"]
        return node["online"] and node

    address = agent.wait_for(online_node, "the agent's link")["services"]["kubelet"]["address"]
    host.connect(("127.0.0.1", int(address.rpartition(":")[2]))).sendall(b"hello")
    with service.accept()[0] as accepted:
        accepted.settimeout(service.gettimeout())
        assert accepted.recv(5) == b"hello"
    for daemon in (relay, agent):
        assert os.statvfs(f"/proc/{daemon.pid}/root").f_flag & os.ST_RDONLY
        assert psutil.Process(daemon.pid).uids().effective == USER
        assert daemon.stop() == 0
