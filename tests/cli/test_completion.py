"""The completion scripts complete commands, flags and values."""

import os
import subprocess
import sys

import pytest
from click.testing import CliRunner

from tunnel.cli.main import group


def test_bash_completes_with_the_printed_script(tmp_path):
    launcher = tmp_path / "tunnel"
    launcher.write_text(f'#!/bin/sh\nexec "{sys.executable}" -m tunnel "$@"\n')
    launcher.chmod(0o755)
    script = """
        eval "$(tunnel completion bash)"
        tab() {
            COMP_WORDS=("$@") COMP_CWORD=$(($# - 1)) COMPREPLY=()
            _tunnel_completion tunnel
            echo "${COMPREPLY[@]}"
        }
        tab tunnel ag; tab tunnel agent --no-d; tab tunnel agent --transport q
    """
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    output = subprocess.check_output(["bash", "-c", script], env=environment, text=True)
    assert output.splitlines() == ["agent", "--no-direct", "quic"]


@pytest.mark.parametrize("shell", ["zsh", "fish"])
def test_the_other_shells_get_their_own_script(shell):
    assert (
        f"_TUNNEL_COMPLETE={shell}_complete"
        in CliRunner().invoke(group, ["completion", shell]).stdout
    )
