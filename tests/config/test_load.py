import re
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import broker
from broker.config import keys
from broker.config import settings as sections
from broker.config.errors import ConfigError
from broker.config.limits import Limit, parse_bytes
from broker.config.plugins import read_enabled_plugins, write_enabled_plugins
from broker.config.reference import with_reference
from broker.config.render import get_all_env, get_env, render_environment
from broker.config.settings import DefaultUser, HttpListener, Listener, Permissions, Settings
from broker.config.table import TABLE
from broker.protocols.amqp091 import handshake

BOTH_PLUGINS = {"RABBITMQ_ENABLED_PLUGINS": "rabbitmq_management,rabbitmq_prometheus"}


def rabbit(pairs):
    return f"[{{rabbit, [{pairs}]}}]."


def test_no_files_give_the_defaults_and_no_notices(site):
    loaded = site.load()
    assert (loaded.settings, loaded.notices, loaded.files) == (Settings(), (), ())


def test_each_source_beats_those_before_it(site):
    assert site.settings("default_user = main").default_user == "main"
    site.write("conf.d/a.conf", "default_user = directory")
    site.write("conf.d/b.conf.bak", "default_user = backup")
    assert site.settings().default_user == "directory"
    assert site.settings(advanced=rabbit('{default_user, <<"advanced">>}')).default_user == "advanced"
    arguments = {"RABBITMQ_SERVER_START_ARGS": '-rabbit default_user <<"argument">>'}
    assert site.settings(**arguments).default_user == "argument"
    assert site.settings(**arguments, RABBITMQ_DEFAULT_USER="variable").default_user == "variable"


def test_the_classic_file_is_preferred_and_the_other_is_named(site):
    site.write("rabbitmq.config", rabbit("{heartbeat, 1}"))
    loaded = site.load("heartbeat = 2")
    assert loaded.settings.heartbeat == 1
    assert "rabbitmq.conf is not read" in loaded.notices[0]


def test_the_extension_may_be_in_capitals(site):
    path = site.write("RABBITMQ.CONFIG", rabbit("{heartbeat, 1}"))
    assert site.settings(RABBITMQ_CONFIG_FILE=path).heartbeat == 1


def test_a_named_file_that_is_missing_gets_a_notice(site):
    assert "no configuration file at" in site.load(RABBITMQ_CONFIG_FILE=site.home / "gone.conf").notices[0]


def test_lists_gather_across_files_in_numeric_order(site):
    site.write("conf.d/more.conf", "listeners.tcp.2 = 2\nlisteners.tcp.default = 1\nlisteners.tcp.same = 1")
    assert [each.port for each in site.settings("listeners.tcp.10 = 10").tcp_listeners] == [1, 2, 10]


@pytest.mark.parametrize(
    ("text", "host"),
    [("1", ""), (":::1", "::"), ("::1:1", "::1"), ("[::1]:1", "::1"), ("localhost:1", "localhost")],
)
def test_listener_addresses(site, text, host):
    assert site.settings(f"listeners.tcp.a = {text}").tcp_listeners == (Listener(host, 1),)


def test_classic_listener_addresses(site):
    found = site.settings(advanced=rabbit('{tcp_listeners, [1, {"auto", 2}, {{0,0,0,0,0,0,0,1}, 3, inet6}]}'))
    assert found.tcp_listeners == (Listener("", 1), Listener("", 2), Listener("0:0:0:0:0:0:0:1", 3))


@pytest.mark.parametrize(
    ("text", "size"),
    [("7", 7), ("2kB", 2000), ("2k", 2048), ("2 MB", 2 * 10**6), ("2Mi", 2**21), ("1.5GiB", 3 * 2**29)],
)
def test_sizes(text, size):
    assert parse_bytes(text) == size


def test_an_absolute_limit_beats_a_relative_one(site):
    found = site.settings("disk_free_limit.absolute = 1GB\ndisk_free_limit.relative = 2.0")
    assert found.disk_free_limit == Limit(absolute=10**9)


def test_includes_long_values_and_dotted_names(site):
    site.write("site/one.conf", "default_users.j\\.doe.tags = a, b\ndefault_users.j\\.doe.read = ^$")
    found = site.settings(
        "include site/*.conf\ndefault_user = x\ncluster_name = $(default_user)y\n"
        "management.csp.policy = '''\n  default-src 'self';\n  img-src *\n'''"
    )
    assert found.default_users == (DefaultUser("j.doe", tags=("a", "b"), permissions=Permissions(read="^$")),)
    assert found.cluster_name == "xy"
    assert found.management.headers == {"content-security-policy": "default-src 'self'; img-src *"}


def test_erlang_arguments_take_several_keys_and_applications(site):
    loaded = site.load(
        RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS='+S 2:2 -rabbit heartbeat 5 tcp_listeners [{"::1", 9}] '
        '-setcookie hush -rabbitmq_management path_prefix "/m/"'
    )
    assert (loaded.settings.heartbeat, loaded.settings.tcp_listeners) == (5, (Listener("::1", 9),))
    assert loaded.settings.management.path_prefix == "/m"
    assert loaded.notices[0].endswith("no effect in Leveret: +S -setcookie")


@pytest.mark.parametrize("arguments", ["-rabbit heartbeat 5s", "-rabbit heartbeat", "-config /etc/other"])
def test_a_bad_erlang_argument_names_its_variable(site, arguments):
    assert site.refusal(RABBITMQ_SERVER_ERL_ARGS=arguments).startswith("RABBITMQ_SERVER_ERL_ARGS: ")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("hartbeat = 1", "did you mean 'heartbeat'?"),
        ("Heartbeat = 1", "did you mean 'heartbeat'?"),
        ("listener.tcp.main = 1", "did you mean 'listeners.tcp.main'?"),
        ("tcp_listeners = 1", "did you mean 'listeners.tcp.<n>'?"),
        ("hipe_compil = true", "did you mean 'hipe_compile'?"),
        ("ssl_options.verfy = verify_peer", "did you mean 'ssl_options.verify'?"),
        ("server_properties = x", "advanced.config only"),
        ("heart\x1bbeat = 1", r"'heart\x1bbeat'"),
        ("heartbeat 1", "expected 'key = value'"),
        ('heartbeat = "1"', "remove the double quotes"),
        ("heartbeat =", "the value is missing"),
        ("; heartbeat = 1", "a comment starts with #"),
        ("[{rabbit, []}].", "Erlang terms belong in a .config file"),
        ("heartbeat = 65536", "not from 0 to 65535"),
        ("frame_max = 100", "not from 4096"),
        ("workers = 65", "not from 0 to 64"),
        ("max_message_size = 513MiB", "not from 1 to 536870912"),
        ("vm_memory_high_watermark.relative = 60", "not a number from 0 to 1"),
        ("vm_memory_high_watermark.relative = 0,6", "not a number from 0 to 1"),
        ("disk_free_limit.absolute = 1.5", "not a size"),
        ("listeners.tcp = 5672", "can only be none"),
        ("listeners.tcp.1 = 127.0.0.1", "neither a port nor address:port"),
        ("proxy_protocol = yes", "neither true nor false"),
        ("default_permissions.read = (", "not a regular expression"),
        ("default_pass = 'a' b", "text follows the closing quote"),
        ("default_pass = $(UNSET)", "'UNSET' is not set"),
        ("default_pass = '''", "never closed"),
        ("log.file.rotation.date = daily", "not a rotation time"),
        ("load_definitions = /no/such.json", "does not exist"),
        ("default_policies.operator.a.expires = soon", "not a duration"),
        ("include rabbitmq.conf", "includes itself"),
        ("include gone.conf", "no file 'gone.conf'"),
        ("listeners.ssl.1 = 5671", "needs a certificate"),
        ("cluster_partition_handling = pause_if_all_down", "needs cluster_partition_handling.pause_if"),
        ("cluster.etcd.endpoints.1 = ftp://far", "write https://host:port"),
        ("cluster_formation.peer_discovery_backend = k8s", "only from a list"),
        ("auth_backends.1 = ldap", "only the internal backend"),
        ("auth_backends.2.authz = rabbit_auth_backend_http", "only the internal backend"),
        ("http_dispatch.auth_backends.1 = ldap", "only the internal backend"),
        ("ssl_options.crl_check = true", "revocation"),
        (
            "credential_validator.validation_backend = rabbit_credential_validator_password_regexp",
            "needs credential_validator.regexp",
        ),
        ("definitions.import_backend = https", "local files only"),
        ("management.disable_basic_auth = true", "password login"),
        ("default_pass = encrypted:abc", "encrypted values"),
    ],
)
def test_a_line_that_cannot_be_honoured_stops_the_start(site, line, cause):
    refusal = site.refusal(f"# one\nchannel_max = 2\n{line}\n", **BOTH_PLUGINS)
    assert refusal.startswith("rabbitmq.conf:3: ")
    assert cause in refusal


@pytest.mark.parametrize(
    ("pair", "cause"),
    [
        ("{heartbeat, [1]}", "heartbeat: expected a single value"),
        ("{heartbeat, 1.5}", "not a whole number"),
        ("{heartbeat, 1, 2}", "expected a {key, value} pair"),
        ("{tcp_listeners, 5672}", "expected a list"),
        ("{default_user, <<255>>}", "not UTF-8"),
        ('{default_pass, {encrypted, <<"x">>}}', "encrypted values"),
        ("{auth_backends, [{rabbit_auth_backend_internal, [rabbit_auth_backend_ldap]}]}", "internal backend"),
        ("{ssl_options, [{verify_fun, {m, f}}]}", "ignoring a TLS option is not safe"),
        ("{ssl_options, [{verifyy, verify_peer}]}", "did you mean 'verify'?"),
        ("{ssl_options, [{cacerts, [<<1>>]}]}", "give this in a file"),
        ("{ssl_options, [{crl_check, peer}]}", "revocation"),
        ("{cluster_nodes, {['b@far'], tape}}", "not one of disc, ram"),
    ],
)
def test_a_term_that_cannot_be_honoured_stops_the_start(site, pair, cause):
    refusal = site.refusal(advanced=rabbit(f"\n{{channel_max, 2}},\n{pair}\n"))
    assert refusal.startswith("advanced.config:3: ")
    assert cause in refusal


def test_harmless_values_of_refused_keys_start(site):
    text = "auth_backends.1 = internal\nssl_options.crl_check = false\nauth_ldap.servers.1 = unused"
    assert site.settings(text) == Settings()


def test_a_misspelt_classic_key_gets_a_suggestion(site):
    assert site.load(advanced=rabbit("{hearbeat, 1}")).notices[0].endswith("did you mean 'heartbeat'?")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("heartbeat = 1".encode("utf-16"), "not UTF-8"),
        ("heartbeat = 1".encode("utf-16-le"), "not UTF-8"),
        (b"#" * (2**20 + 1), "larger than 1 MiB"),
        (b"a = xx\n" + b"a = $(a)$(a)\n" * 40, "more than 4 MiB"),
    ],
    ids=["utf-16", "utf-16 unmarked", "large", "doubling"],
)
def test_an_unreadable_or_oversize_file_is_refused(site, content, cause):
    assert cause in site.refusal(content)


def test_a_directory_mounted_in_place_of_the_file_is_refused(site):
    (site.directory / "rabbitmq.conf").mkdir(parents=True)
    assert site.refusal() == "rabbitmq.conf: cannot be read: Is a directory"


def test_opening_guest_to_other_hosts_gets_a_warning(site):
    assert "guest may log in from other hosts" in site.load("loopback_users.admin = true").notices[0]


@pytest.mark.parametrize(
    ("conf", "variables", "management", "prometheus"),
    [
        ("", {}, [("127.0.0.1", 15672)], []),
        ("", {"RABBITMQ_NODE_PORT": 5680}, [("127.0.0.1", 15680)], []),
        ("", {"RABBITMQ_NODE_PORT": 5680, **BOTH_PLUGINS}, [("", 15680)], [("", 15700)]),
        ("", {"RABBITMQ_NODE_PORT": 0}, [("127.0.0.1", 0)], []),
        ("", {"RABBITMQ_NODE_PORT": 60000}, [], []),
        ("management.path_prefix = /m", {}, [("127.0.0.1", 15672)], []),
        ("management.tcp.port = 80", {}, [("", 80)], []),
        ("management.tcp.ip = ::1", {}, [("::1", 15672)], []),
        ("management.tcp.port = 80", {"RABBITMQ_ENABLED_PLUGINS": ""}, [], []),
        ("prometheus.tcp.listener = none", BOTH_PLUGINS, [("", 15672)], []),
        ("", {"RABBITMQ_ENABLED_PLUGINS": "rabbitmq_shovel_management"}, [("", 15672)], []),
    ],
)
def test_http_listeners(site, conf, variables, management, prometheus):
    found = site.settings(conf, **variables)
    assert found.management.listeners == tuple(HttpListener(*each) for each in management)
    assert found.prometheus.listeners == tuple(HttpListener(*each) for each in prometheus)


def test_the_older_https_spelling_opens_no_plain_listener(site, certificates):
    terms = """[{rabbitmq_management, [{listener, [{port, 1}, {ssl, true},
        {ssl_opts, [{certfile, "DIR/server.pem"}, {keyfile, "DIR/server.key"}]}]}]}]."""
    terms = terms.replace("DIR", str(certificates.directory))
    [listener] = site.settings(advanced=terms).management.listeners
    assert (listener.port, listener.ssl_options.certfile) == (1, f"{certificates.directory}/server.pem")


def test_rewriting_enabled_plugins_keeps_its_link_and_mode(site):
    real = site.write("real", "[old].")
    real.chmod(0o664)
    link = site.directory / "enabled_plugins"
    link.symlink_to(real)
    write_enabled_plugins(str(link), ["rabbitmq_prometheus", "Odd name"])
    assert real.read_text() == "['Odd name',rabbitmq_prometheus].\n"
    assert read_enabled_plugins(str(link)) == {"rabbitmq_prometheus", "Odd name"}
    assert real.stat().st_mode & 0o777 == 0o664
    assert sorted(path.name for path in site.directory.iterdir()) == ["enabled_plugins", "real"]


def test_enabled_plugins_is_made_with_its_directory(site):
    write_enabled_plugins(site.environment().enabled_plugins_file, [])
    assert site.settings().plugins.running == set()


def test_environment_output_reads_back_as_the_same_settings(site):
    text = (Path(__file__).parent / "samples/conf/tuning.conf").read_text()
    before = site.settings(f"{text}\ndefault_pass = ********\ndefault_users.ü.tags = a", **BOTH_PLUGINS)
    assert site.settings("", render_environment(before) + ".", **BOTH_PLUGINS) == before


def test_environment_output_has_one_pair_a_line():
    assert "{heartbeat,60}," in [line.strip() for line in render_environment(Settings()).splitlines()]


def test_one_setting_or_all_of_an_applications_can_be_asked_for():
    assert get_env(Settings(), "default_user") == '{ok,<<"guest">>}'
    assert "{frame_max,131072}" in get_all_env(Settings(), "rabbit")
    assert get_env(Settings(), "consumer_timeout") == "undefined"


def test_secrets_stay_out_of_output_and_errors(site):
    variables = {"RABBITMQ_DEFAULT_PASS": "hush"}
    loaded = site.load("ssl_options.password = hush\ndefault_users.a.password = hush#hush", **variables)
    shown = [render_environment(loaded.settings), repr(loaded), repr(site.environment(**variables))]
    shown += [
        site.refusal(line) for line in ("default_pass hush", "default_pas = hush", "ssl_options.cert = hush")
    ]
    shown += [
        site.refusal("", rabbit(pair)) for pair in ('{default_pass, <<"a"hush">>}', "{default_pass, Hush}")
    ]
    site.write("rabbitmq-env.conf", "DEFAULT_PASS= hush")
    shown.append(site.refusal())
    assert "hush" not in "".join(shown).lower()


def test_no_key_is_both_a_setting_and_inert():
    assert [key for row in TABLE for key in row.keys if keys.is_inert(tuple(key.split(".")))] == []


def test_the_reference_page_is_current():
    page = (Path(__file__).parents[2] / "docs/configuration.rst").read_text()
    assert page == with_reference(page), "run: python -m broker.config.reference docs/configuration.rst"


ODD_VALUES = ["0", "-1", "1.0e99", "true", "none", "[]", "{}", "[{a,b}]", "[[1]]", "{a,{b}}", "#{a=>b}", '""']
ODD_VALUES += ['"\\x{D800}"', "<<0>>", "[{1,2,3}]", "{absolute,[]}", "[{{1,2},3}]", "[{a,[{tags,1}]}]"]


@settings(derandomize=True, deadline=None, max_examples=400, suppress_health_check=list(HealthCheck))
@given(st.sampled_from(TABLE), st.sampled_from(ODD_VALUES), st.booleans())
def test_any_value_gives_usable_settings_or_a_located_refusal(site, row, value, as_term):
    conf, term = "", value
    if row.classic and (as_term or not row.keys):
        for key in reversed(row.classic[0].split(".")):
            term = f"[{{{key}, {term}}}]"
    else:
        conf, term = f"{row.keys[0]} = {value}", "[]"
    try:
        shown = render_environment(site.settings(conf, term + ".", **BOTH_PLUGINS))
    except ConfigError as error:
        assert ".conf:1: " in str(error) or ".config:1: " in str(error)
    else:
        assert shown.encode().startswith(b"[{rabbit,")


def test_a_timeout_that_nothing_waits_for_gets_a_notice_in_both_formats(site):
    loaded = site.load("channel_operation_timeout = 1", "[{rabbit, [{channel_operation_timeout, 1}]}].")
    assert [notice.split(": ")[1] for notice in loaded.notices] == [
        "channel_operation_timeout has no effect in Leveret"
    ] * 2


def test_a_default_type_that_would_fail_every_declare_is_refused(site):
    assert "default_queue_type: 'stream'" in site.refusal("default_queue_type = stream")


def test_every_setting_is_read_by_the_broker():
    """One that is only parsed belongs among the inert keys, so that the log says so."""
    package = Path(broker.__file__).parent
    readers = {*package.rglob("*.py")} - {*package.glob("config/**/*.py")} | {
        package / f"config/{name}.py" for name in ("settings", "tls")
    }
    read = {name for path in readers for name in re.findall(r"\.(\w+)", path.read_text())}
    fields = {name for one in sections._Section.__subclasses__() for name in one.__struct_fields__}
    assert len(fields) > 100
    assert fields - read == set()


def test_no_larger_frame_is_offered_than_a_connection_takes(site):
    loaded = site.load("frame_max = 32MB")
    assert loaded.settings.frame_max == handshake.FRAME_SIZE_MAX
    assert "frame_max: Leveret offers at most 16777216" in loaded.notices[0]
