"""`tunnel doctor` with nothing, or the wrong thing, to examine."""

from tests.doctor.visits import Visit, join_with_echo


def test_an_unused_state_directory_fails_with_the_next_step_and_stays_unmade(loopback):
    done = loopback.tunnel("doctor", "--state", loopback.folder / "none", check=False)
    assert (done.returncode, done.stderr) == (1, "")
    assert "FAIL  process" in done.stdout and "--join TOKEN" in done.stdout
    assert not (loopback.folder / "none").exists()


def test_a_mistyped_token_is_a_usage_error_that_does_not_repeat_it(loopback):
    done = loopback.tunnel("doctor", "--join", "tunnel1abcdefgh", check=False)
    assert done.returncode == 2
    assert "mistyped" in done.stderr and "abcdefgh" not in done.stderr


def test_a_config_gives_the_state_and_the_services_of_a_stopped_agent(lab):
    agent = join_with_echo(lab.relay(), lab.host("a"))
    agent.stop()
    config = lab.folder / "agent.yaml"
    config.write_text(f"state: {agent.state}\nexpose: ['{agent.flags[-1]}']\n")
    visit = Visit(agent.host, "--config", config).blames("process", "no agent is running")
    assert "echo: " in visit.said("exit", "ok")

    (agent.state / "enrolment.json").write_text("{")
    Visit(agent.host, "--config", config).blames("process", "enrolment.json is damaged")
