"""Unpack Debian and conda-forge packages into a folder, without root and without installing."""

import asyncio
import platform
import shutil
import subprocess
import tempfile
from pathlib import Path
from unittest import SkipTest

from msgspec import Struct


class Unavailable(SkipTest):
    """This machine cannot provide something. Under pytest that skips the test, with the reason."""


class Apt(Struct, frozen=True):
    """A package from this machine's own mirror, with those of its dependencies that are missing.

    With a `suite`, it comes from that release of Debian instead, and alone.
    """

    package: str
    suite: str = ""

    def __str__(self):
        return "-".join(filter(None, ["apt", self.suite, self.package]))

    def unpack(self, prefix: Path) -> None:
        if not shutil.which("apt-get"):
            raise Unavailable("this machine has no apt-get")
        with tempfile.TemporaryDirectory() as folder:
            work = Path(folder)
            (work / "lists/partial").mkdir(parents=True)
            (work / "archives/partial").mkdir(parents=True)
            (work / "sources.list").write_text(self._sources())
            # The machine's configuration, for its proxies, but none of its state and hooks.
            (work / "apt.conf").write_text(
                f'Dir::Etc::SourceList "{work}/sources.list"; Dir::Etc::SourceParts "-";\n'
                f'Dir::State::Lists "{work}/lists"; Dir::Cache "{work}";\n'
                'Acquire::Languages "none"; Acquire::Retries "3"; Debug::NoLocking "true";\n'
                "#clear APT::Update;\n#clear DPkg;\n"
            )
            apt = ["apt-get", "--quiet", "--yes", "--config-file", work / "apt.conf"]
            _run(*apt, "update", "--error-on=any")
            if self.suite:
                _run(*apt, "download", self.package, cwd=work / "archives")
            else:
                only_fetch = ["--download-only", "--reinstall", "--no-install-recommends"]
                _run(*apt, "install", *only_fetch, self.package)
            for archive in work.glob("archives/*.deb"):
                _run("dpkg-deb", "--extract", archive, prefix)

    def _sources(self) -> str:
        system = platform.freedesktop_os_release()
        release = system.get("VERSION_CODENAME", "")
        if self.suite and system["ID"] != "debian":
            raise Unavailable(f"this machine's mirror does not hold Debian {self.suite}")
        fields = "--format=$(REPO_URI) $(RELEASE) $(COMPONENT)"
        listed = _run("apt-get", "indextargets", "--no-release-info", fields).splitlines()
        keyring = f"/usr/share/keyrings/{system['ID']}-archive-keyring.gpg"
        sources = set()
        for mirror, suite, component in (line.split() for line in listed if line.count(" ") == 2):
            if suite == release or (not self.suite and suite.startswith(f"{release}-")):
                sources.add(
                    f"deb [signed-by={keyring}] {mirror} {self.suite or suite} {component}\n"
                )
        return "".join(sorted(sources))


class Conda(Struct, frozen=True):
    package: str
    version: str

    def __str__(self):
        return f"conda-{self.package}-{self.version}"

    def unpack(self, prefix: Path) -> None:
        import rattler

        async def install():
            records = await rattler.solve(
                ["conda-forge"],
                [f"{self.package} {self.version}.*"],
                gateway=rattler.Gateway(cache_dir=prefix.parent / "conda"),
                virtual_packages=rattler.VirtualPackage.detect(),
            )
            await rattler.install(
                records, prefix, cache_dir=prefix.parent / "conda", show_progress=False
            )

        try:
            asyncio.run(install())
        except Exception as error:  # rattler's errors share no narrower base
            raise Unavailable(str(error).strip()) from error


def _run(*argv, cwd=None) -> str:
    done = subprocess.run(argv, cwd=cwd, capture_output=True, text=True)
    if done.returncode:
        raise Unavailable(f"{argv[0]} failed: {done.stderr.strip()[-500:]}")
    return done.stdout
