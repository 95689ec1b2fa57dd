"""Running programs on a lab host with less than root's power."""

from pathlib import Path

WITHOUT_CAPABILITIES = ("setpriv", "--bounding-set=-all", "--inh-caps=-all", "--no-new-privs")


def has_no_capabilities(process):
    return "CapEff:\t0000000000000000" in Path(f"/proc/{process.pid}/status").read_text()


def as_ordinary_user(host):
    """A command prefix. The user lives in a user namespace, so it can read this checkout."""
    user = ("unshare", "--map-user=1000", "--map-group=1000")
    session = host.start(*user, "sh", "-c", "echo ready; exec sleep infinity", name="user")
    session.wait_for_log("ready")
    return ("nsenter", f"--target={session.pid}", "--user", "--preserve-credentials")
