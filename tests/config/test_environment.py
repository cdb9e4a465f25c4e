import os
import socket
import stat
import subprocess
import sys

import msgspec
import pytest

from broker.config import env_file
from broker.config.environment import Environment, control_socket_path, find_control_socket
from broker.config.errors import ConfigError

HOST = socket.gethostname().partition(".")[0]


def test_default_paths_are_under_the_home_directory(site):
    environment = site.environment()
    assert environment.node_name == f"rabbit@{HOST}"
    assert environment.data_dir == f"{site.home}/.local/share/leveret/rabbit@{HOST}"
    assert environment.log_file == f"{site.home}/.local/state/leveret/rabbit@{HOST}.log"
    assert environment.pid_file == f"{environment.data_dir}.pid"


def test_xdg_variables_move_the_defaults(site):
    environment = site.environment(XDG_DATA_HOME="/d", XDG_STATE_HOME="/s", RABBITMQ_NODENAME="n@h")
    assert (environment.data_dir, environment.log_file) == ("/d/leveret/n@h", "/s/leveret/n@h.log")


def test_system_files_count_until_the_user_has_some(site):
    (site.home / "etc/rabbitmq").mkdir(parents=True)
    (site.home / "etc/rabbitmq/rabbitmq.conf").write_text("heartbeat = 1\nchannel_max = 1")
    site.directory.mkdir(parents=True)
    assert site.settings().heartbeat == 1
    settings = site.settings("heartbeat = 2")
    assert (settings.heartbeat, settings.channel_max) == (2, 2047)


def test_an_environment_reaches_a_child_despite_other_programs_binary_variables(site):
    environment = site.environment(OTHER="\udcff", RABBITMQ_LOGS="-")
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(environment), type=Environment) == environment


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("NODENAME", "../up@host", "is not a node name"),
        ("NODENAME", "a@b@c", "is not a node name"),
        ("NODENAME", "n" * 300, "is not a node name"),
        ("NODE_PORT", "65536", "RABBITMQ_NODE_PORT: '65536' is not a port"),
        ("NODE_PORT", "tcp://10.0.0.1:5672", "is not a port"),
        ("NODE_IP_ADDRESS", "127.0.0.256", "RABBITMQ_NODE_IP_ADDRESS: '127.0.0.256' is not an IP address"),
        ("MNESIA_BASE", "/\udcff", "RABBITMQ_MNESIA_BASE: is not UTF-8"),
    ],
)
def test_a_malformed_variable_is_named(site, name, value, cause):
    assert cause in site.refusal(**{f"RABBITMQ_{name}": value})


def test_an_env_file_from_windows_is_read(site):
    site.write("rabbitmq-env.conf", "\ufeffNODENAME=a@b\r\nNODE_PORT=1234\r\n")
    assert (site.environment().node_name, site.environment().node_port) == ("a@b", 1234)


def test_an_env_file_may_print_read_and_change_the_path(site):
    site.write("rabbitmq-env.conf", "echo hello\nread line\nPATH=/nowhere\nNODE_PORT=1234\n[ -n '' ] && true")
    assert site.environment().node_port == 1234


def test_only_the_env_file_may_leave_the_prefix_out(site):
    site.write("rabbitmq-env.conf", "# LOGS=x\nNODE_PORT=1234")
    environment = site.environment(LOGS="-", NODE_PORT=1234)
    assert environment.log_file is not None
    assert environment.node_port == 1234


@pytest.mark.parametrize(
    ("script", "start"),
    [
        ("A=1\nNODE_PORT = 5673", "rabbitmq-env.conf:2: no such command"),
        ("A=1\nB='open", "rabbitmq-env.conf:2: "),
        ("exit 0", "rabbitmq-env.conf: the script exited early"),
    ],
)
def test_a_broken_env_file_stops_the_start(site, script, start):
    site.write("rabbitmq-env.conf", script)
    assert site.refusal().startswith(start)


def test_an_env_file_that_hangs_is_given_up(site, monkeypatch):
    monkeypatch.setattr(env_file, "TIMEOUT_S", 0.1)
    site.write("rabbitmq-env.conf", "while :; do :; done")
    assert "did not finish" in site.refusal()


@pytest.fixture
def run_dir(tmp_path_factory, monkeypatch):
    directory = tmp_path_factory.mktemp("r") / "run"
    monkeypatch.setenv("LEVERET_RUN_DIR", str(directory))
    return directory


def test_the_longest_names_get_sockets_of_their_own(run_dir):
    for last in "ab":
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(control_socket_path("n" * 190 + "@" + last))
    assert len(os.listdir(run_dir)) == 2
    assert stat.S_IMODE(run_dir.stat().st_mode) == 0o700


def test_a_bare_name_finds_the_same_socket(run_dir):
    assert find_control_socket("rabbit") == control_socket_path(f"rabbit@{HOST}")


def test_the_socket_is_the_same_for_a_shell_cron_and_systemd(monkeypatch):
    monkeypatch.delenv("LEVERET_RUN_DIR", raising=False)
    in_shell = control_socket_path("a@b")
    for name in ("HOME", "TMPDIR", "XDG_RUNTIME_DIR"):
        monkeypatch.setenv(name, "/elsewhere")
    assert control_socket_path("a@b") == in_shell


@pytest.mark.parametrize("fault", ["open to others", "a link", "another user's"])
def test_a_run_directory_that_is_not_ours_alone_is_refused(run_dir, monkeypatch, fault):
    if fault == "a link":
        run_dir.symlink_to(run_dir.parent)
    else:
        run_dir.mkdir()
        run_dir.chmod(0o755 if fault == "open to others" else 0o700)
    if fault == "another user's":
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(ConfigError, match="must be a directory of mode 700"):
        control_socket_path("a@b")


def test_a_health_check_imports_nothing_heavy():
    program = "import sys, broker.config.environment; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"trio", "ssl", "regex", "subprocess", "logging", "broker.config.table"} & set(modules)
