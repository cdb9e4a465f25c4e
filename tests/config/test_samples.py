"""Files in the forms that deployments use, and the examples in configs/."""

import shutil
from pathlib import Path

import msgspec
import pytest

from broker.config.limits import Limit
from broker.config.settings import HttpListener, Listener, Permissions, Settings, TcpOptions
from broker.config.tls import server_context
from broker.config.tls_files import read_files

SAMPLES = Path(__file__).parent / "samples"
EXAMPLES = Path(__file__).parents[2] / "configs"
HTTP_PLUGINS = {"rabbitmq_management_agent", "rabbitmq_web_dispatch"}
LOCAL = "127.0.0.1"


@pytest.fixture
def load(site):
    def load(name, variable="RABBITMQ_CONFIG_FILE", **variables):
        loaded = site.load(**{variable: SAMPLES / name}, **variables)
        sent = msgspec.msgpack.decode(msgspec.msgpack.encode(loaded.settings), type=Settings)
        assert sent == loaded.settings
        return loaded

    return load


def test_a_container_file_replaces_the_default_user(load):
    settings = load("conf/container.conf").settings
    assert (settings.default_user, settings.default_pass) == ("pilot", "slack-water")
    assert settings.default_vhost == "harbour"
    assert settings.default_user_tags == ("administrator", "tug")
    assert settings.default_permissions == Permissions(configure=r"^harbour\..*")
    assert (settings.heartbeat, settings.consumer_timeout, settings.loopback_users) == (0, 43_200_000, ())
    assert (settings.log.console, settings.log.console_level, settings.log.file) == (True, "warning", None)


def test_units_spacing_and_repeated_keys_are_read(load):
    settings = load("conf/tuning.conf").settings
    assert settings.vm_memory_high_watermark == Limit(absolute=1280 * 2**20)
    assert settings.disk_free_limit == Limit(absolute=150_000_000)
    assert settings.total_memory_available_override_value == 3 * 10**9
    assert (settings.channel_max, settings.frame_max, settings.heartbeat) == (48, 32768, 35)
    assert (settings.max_message_size, settings.queue_index_embed_msgs_below) == (2**21, 1024)
    assert settings.tcp_listen_options == TcpOptions(2048, True, True, 131072, 65536, linger=0)


def test_each_key_with_no_effect_gets_one_notice(load):
    notices = load("conf/tuning.conf").notices
    assert len(notices) == 3
    assert notices[1] == f"{SAMPLES}/conf/tuning.conf:25: hipe_compile has no effect in Leveret"


def test_passwords_are_quoted_as_in_rabbitmq(load):
    loaded = load("conf/quoting.conf", SAMPLE_SECRET="from#env", SAMPLE_SITE="north")
    assert {user.name: user.password for user in loaded.settings.default_users} == {
        "hash": "bow",
        "single": "port#side = left",
        "double": '"in-quotes"',
        "equals": "a2VlbA==",
        "spaces": "high tide",
        "digits": "0042",
        "fromenv": "from#env",
    }
    assert {(user.vhost_pattern, user.permissions) for user in loaded.settings.default_users} == {
        (".*", Permissions())
    }
    assert (loaded.settings.cluster_name, loaded.settings.default_user) == ("dock-north-1", "guest")
    cut, in_quotes = loaded.notices
    assert "default_users.hash.password ends at the #" in cut
    assert "double quotes are part of the value of default_users.double.password" in in_quotes


def test_carriage_returns_are_not_part_of_values(load):
    settings = load("conf/windows-crlf.conf").settings
    assert (settings.default_user, settings.default_pass, settings.heartbeat) == ("purser", "line-feed", 13)


def test_a_byte_order_mark_is_not_part_of_the_first_key(load):
    settings = load("conf/windows-bom.conf").settings
    assert (settings.heartbeat, settings.channel_max) == (14, 88)


def test_several_listeners_and_relative_limits(load):
    settings = load(
        "conf/listeners.conf", SAMPLE_PORT=5801, SAMPLE_PORT_2=5802, SAMPLE_HTTP_PORT=15801
    ).settings
    assert settings.tcp_listeners == (Listener(LOCAL, 5801), Listener(LOCAL, 5802))
    assert settings.management.listeners == (HttpListener(LOCAL, 15801),)
    assert (settings.management.path_prefix, settings.loopback_users) == ("/broker", ())
    assert settings.vm_memory_high_watermark.in_bytes(1000) == 750
    assert settings.disk_free_limit.in_bytes(1000) == 20


def test_tls_agrees_on_the_listed_version_and_first_cipher(load, certificates):
    settings = load("conf/tls.conf", SAMPLE_PORT=5801, SAMPLE_CERTS=certificates.directory).settings
    assert (settings.tcp_listeners, settings.ssl_listeners) == ((), (Listener(LOCAL, 5801),))
    assert settings.ssl_cert_login_from == "common_name"
    server = certificates.handshake(server_context(read_files(settings.ssl_options, "ssl_options")))
    assert (server.version(), server.cipher()[0]) == ("TLSv1.2", "ECDHE-RSA-AES128-GCM-SHA256")


@pytest.mark.parametrize("name", ["solo", "solo@localhost", ""])
def test_a_cluster_of_one_starts(load, name):
    settings = load("conf/cluster-of-one.conf", **({"RABBITMQ_NODENAME": name} if name else {})).settings
    assert (settings.cluster_name, settings.default_queue_type) == ("quay.example", "quorum")


@pytest.mark.parametrize("plugins", ["rabbitmq_management", ""])
def test_definitions_are_loaded_with_or_without_management(load, site, plugins):
    path = site.write("definitions.json", "{}")
    loaded = load("conf/load-definitions.conf", SAMPLE_DEFINITIONS=path, RABBITMQ_ENABLED_PLUGINS=plugins)
    assert loaded.settings.load_definitions == str(path)


@pytest.mark.parametrize("location", ["conf/conf.d", "conf/conf.d/*.conf"])
def test_a_directory_is_read_in_name_order(load, location):
    settings = load(location, "RABBITMQ_CONFIG_FILES").settings
    assert (settings.heartbeat, settings.channel_max) == (24, 120)


def test_a_key_of_an_absent_plugin_changes_nothing(load):
    loaded = load("conf/plugin-not-enabled.conf")
    assert loaded.settings == Settings()
    assert "stomp.default_user has no effect" in loaded.notices[0]


@pytest.mark.parametrize(
    ("variable", "name", "message"),
    [
        (
            "CONFIG_FILE",
            "conf/bad-unknown-key.conf",
            "2: unknown key 'disk_free_limit.absolut'; did you mean 'disk_free_limit.absolute'?",
        ),
        ("CONFIG_FILE", "conf/bad-value.conf", "1: heartbeat: '45s' is not a whole number of seconds"),
        ("CONFIG_FILE", "classic/bad-trailing-comma.config", "5: syntax error: remove the comma before"),
        ("ENABLED_PLUGINS_FILE", "plugins/bad-no-full-stop", "1: syntax error: expected a full stop"),
    ],
)
def test_a_mistake_is_named_with_its_file_and_line(site, variable, name, message):
    assert site.refusal(**{f"RABBITMQ_{variable}": SAMPLES / name}).startswith(f"{SAMPLES / name}:{message}")


def test_a_classic_file_is_found_without_its_extension(load):
    assert load("classic/minimal").settings.tcp_listeners == (Listener(LOCAL, 5801),)


def test_a_full_classic_file_is_read(load):
    settings = load("classic/full-3.6.config").settings
    assert settings.tcp_listeners == (Listener(LOCAL, 5801), Listener(LOCAL, 5802))
    assert settings.management.listeners == (HttpListener(LOCAL, 15801),)
    assert (settings.default_user, settings.default_pass) == ("skipper", '90%"calm"')
    assert (settings.default_vhost, settings.default_user_tags) == ("/marina", ("administrator", "dog-watch"))
    assert settings.default_permissions == Permissions(configure=r"^marina\.")
    assert (settings.heartbeat, settings.frame_max, settings.channel_max) == (300, 32768, 0)
    assert settings.vm_memory_high_watermark == Limit(absolute=768 * 2**20)
    assert settings.disk_free_limit == Limit(relative=0.02)
    assert (settings.server_properties, settings.auth_mechanisms) == ({"coast": "east"}, ("PLAIN",))
    assert settings.log.categories == {"connection": "error", "channel": "warning"}
    assert settings.tcp_listen_options == TcpOptions(backlog=256, linger=0)


def test_advanced_config_beats_rabbitmq_conf_key_by_key(load, site):
    site.write("rabbitmq.conf", "heartbeat = 9\nconsumer_timeout = 1000\nchannel_max = 7")
    settings = load("classic/advanced.config", "RABBITMQ_ADVANCED_CONFIG_FILE").settings
    assert (settings.heartbeat, settings.consumer_timeout, settings.channel_max) == (41, None, 7)


def test_the_env_file_names_the_node(site):
    environment = site.environment(RABBITMQ_CONF_ENV_FILE=SAMPLES / "env/plain.conf")
    assert (environment.node_name, environment.node_port) == ("ferry@localhost", 5801)
    assert environment.node_ip_address == LOCAL


def test_the_real_environment_beats_only_names_without_the_prefix(site):
    environment = site.environment(
        RABBITMQ_CONF_ENV_FILE=SAMPLES / "env/plain.conf", RABBITMQ_NODENAME="real@here", RABBITMQ_NODE_PORT=1
    )
    assert (environment.node_name, environment.node_port) == ("real@here", 5801)


def test_a_listener_in_rabbitmq_conf_beats_the_environment(load, site):
    site.write("rabbitmq.conf", "listeners.tcp.default = 5900")
    assert load("env/plain.conf", "RABBITMQ_CONF_ENV_FILE").settings.tcp_listeners == (Listener("", 5900),)


def test_the_env_file_is_a_shell_script(load, site):
    environment = site.environment(RABBITMQ_CONF_ENV_FILE=SAMPLES / "env/shell.conf")
    assert environment.data_dir == f"{site.home}/pier data/pier9@localhost"
    assert environment.log_file == f"{site.home}/logs/pier9@localhost.log"
    assert environment.pid_file == f"{site.home}/pier.pid"
    settings = load("env/shell.conf", "RABBITMQ_CONF_ENV_FILE").settings
    assert (settings.tcp_listeners, settings.channel_max) == ((Listener(LOCAL, 5802),), 66)


@pytest.mark.parametrize(
    ("name", "running", "missing"),
    [
        ("compact", {"rabbitmq_management", "rabbitmq_prometheus", *HTTP_PLUGINS}, []),
        ("dependencies-listed", {"rabbitmq_management", *HTTP_PLUGINS}, ["shovel", "shovel_management"]),
        ("obsolete-crlf", {"rabbitmq_management", *HTTP_PLUGINS}, ["management_visualiser"]),
        ("none", set(), []),
    ],
)
def test_plugins_run_with_their_dependencies_and_missing_ones_are_named(load, name, running, missing):
    loaded = load(f"plugins/{name}", "RABBITMQ_ENABLED_PLUGINS_FILE")
    assert loaded.settings.plugins.running == running
    assert [notice.split()[1] for notice in loaded.notices] == [f"rabbitmq_{name}" for name in missing]


def test_the_development_example_stays_on_loopback(site):
    loaded = site.load(RABBITMQ_CONFIG_FILE=EXAMPLES / "development/rabbitmq.conf")
    listeners = (*loaded.settings.tcp_listeners, *loaded.settings.management.listeners)
    assert ({listener.host for listener in listeners}, loaded.notices) == ({LOCAL}, ())


def test_the_production_example_serves_only_tls_to_other_hosts(site, certificates):
    installed = shutil.copytree(EXAMPLES / "production", site.home / "etc/rabbitmq")
    (installed / "admin-password").write_text("long # secret\n")
    loaded = site.load(tls_dir=certificates.directory)
    settings = loaded.settings
    assert (settings.tcp_listeners, settings.ssl_listeners, loaded.notices) == ((), (Listener("", 5671),), ())
    assert (settings.default_user, settings.default_pass) == ("admin", "long # secret")
    [management] = settings.management.listeners
    assert (
        certificates.handshake(server_context(read_files(management.ssl_options, "ssl_options"))).version()
        == "TLSv1.3"
    )
    assert settings.prometheus.listeners == (HttpListener(LOCAL, 15692),)


def test_the_three_example_nodes_share_no_port_or_path(site):
    claimed = []
    for env_file in (EXAMPLES / "three-nodes").glob("*-env.conf"):
        environment = site.environment(RABBITMQ_CONF_ENV_FILE=env_file)
        settings = site.settings(RABBITMQ_CONF_ENV_FILE=env_file)
        assert settings.workers == 2
        claimed += [environment.data_dir, environment.log_file, environment.pid_file]
        claimed += [listener.port for listener in (*settings.tcp_listeners, *settings.management.listeners)]
    assert len(set(claimed)) == 15
