"""OpenSSH's remote forwarding, on lab hosts."""

from tests.lab import programs
from tests.lab.hosts import Host
from tunnel.address import Address
from tunnel.demo.processes import Process

_ACCOUNTS = "root:x:0:0::/:/bin/sh\nsshd:x:100:65534::/run/sshd:/bin/false\n"


class SshServer:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._key = host.folder / "ssh-key"  # serves as the host's key and as the user's
        host.run(programs.find("ssh-keygen"), "-t", "ed25519", "-N", "", "-f", self._key)
        host.run("sh", "-ec", "mount -t tmpfs -o mode=755 run /run; mkdir /run/sshd")
        host.replace_file("/etc/passwd", _ACCOUNTS)
        host.replace_file("/etc/shadow", "root:*:::::::\n")
        self.process = host.start(
            *(programs.find("sshd"), "-D", "-e", "-f", "/dev/null", "-h", self._key),
            f"-oAuthorizedKeysFile={self._key}.pub",
            *("-oStrictModes=no", "-oGatewayPorts=yes", "-oPasswordAuthentication=no"),
        )
        host.wait_for_port(22)

    def forward(self, node: Host, port: int, public_port: int, *options: str) -> Process:
        """Make `port` of `node` answer at `address(public_port)`."""
        client = node.start(
            *(programs.find("ssh"), "-F", "/dev/null", "-i", self._key, *options),
            *("-oStrictHostKeyChecking=no", "-oUserKnownHostsFile=/dev/null", "-oBatchMode=yes"),
            *("-oExitOnForwardFailure=yes", "-R", f"{public_port}:127.0.0.1:{port}"),
            # Only a session with a terminal turns Nagle's algorithm off at both ends.
            *("-tt", f"root@{self._host.address}", "echo forwarding; exec sleep infinity"),
        )
        client.wait_for_log("forwarding\n")
        return client

    def address(self, public_port: int) -> Address:
        return Address(self._host.address, public_port)
