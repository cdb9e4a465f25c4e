"""What a node and its command line learn from RABBITMQ_* variables and rabbitmq-env.conf.

Every health check imports this module, so it imports little.
"""

import os
import pwd
import re
import stat
from collections.abc import Mapping

import msgspec

from broker.config.errors import ConfigError, Origin, quoted
from broker.config.files import read_text

AMQP_PORT = 5672
PREFIX = "RABBITMQ_"
NODE_NAME_LENGTH_MAX = 200
# In the order in which they apply.
ERLANG_ARGUMENT_NAMES = ("SERVER_ERL_ARGS", "SERVER_ADDITIONAL_ERL_ARGS", "SERVER_START_ARGS")

# Each variable without its prefix, as rabbitmq-env.conf may also spell it.
_NAMES = (
    *("NODENAME", "USE_LONGNAME", "NODE_PORT", "NODE_IP_ADDRESS", "DIST_PORT", "ERLANG_COOKIE"),
    *("CONFIG_FILE", "CONFIG_FILES", "ADVANCED_CONFIG_FILE", "ENABLED_PLUGINS_FILE", "ENABLED_PLUGINS"),
    *("MNESIA_BASE", "MNESIA_DIR", "LOG_BASE", "LOGS", "PID_FILE"),
    *("DEFAULT_USER", "DEFAULT_PASS", "DEFAULT_VHOST"),
    *("DEFAULT_USER_FILE", "DEFAULT_PASS_FILE", "DEFAULT_VHOST_FILE"),
    *("MOTD_FILE", "PRODUCT_NAME", "PRODUCT_VERSION"),
    *ERLANG_ARGUMENT_NAMES,
)
_CONFIG_DIR_ENTRIES = (
    "rabbitmq.conf",
    "rabbitmq.config",
    "rabbitmq-env.conf",
    "advanced.config",
    "conf.d",
    "enabled_plugins",
)
_SOCKET_PATH_SIZE_MAX = 107
_SERVICE_USERS = ("leveret", "rabbitmq")


class Environment(msgspec.Struct, frozen=True, kw_only=True):
    """A node's name, address and paths. Paths are absolute, and need not exist."""

    node_name: str
    node_port: int = AMQP_PORT
    node_ip_address: str = ""  # "" is every interface.
    data_dir: str
    log_file: str | None  # None is standard output. Settings can override it: see `broker.logs.log_file`.
    log_base: str = ""
    pid_file: str
    config_file: str = ""  # With or without its extension.
    config_files: str = ""  # A directory of *.conf files, or a glob pattern.
    advanced_config_file: str = ""
    enabled_plugins_file: str = ""
    # Every variable, after rabbitmq-env.conf: rabbitmq.conf may name any of them as $(NAME).
    variables: dict[str, str] = {}

    @property
    def cookie_file(self) -> str:
        return os.path.join(self.variables.get("HOME") or _account_home(), ".erlang.cookie")

    @property
    def has_cookie(self) -> bool:
        return bool(self.get("ERLANG_COOKIE")) or os.path.exists(self.cookie_file)

    def get(self, name: str) -> str | None:
        """The value of RABBITMQ_<name>. An empty variable counts as unset."""
        return self.variables.get(PREFIX + name) or None

    def __repr__(self) -> str:
        # The variables hold secrets.
        return f"<Environment of {self.node_name} in {self.data_dir}>"


def read_environment(process_variables: Mapping[str, str]) -> Environment:
    """Raises ConfigError for a malformed variable or a failing rabbitmq-env.conf."""
    variables = dict(process_variables)
    config_dir = _config_dir(variables)
    env_file = os.path.abspath(variables.get(PREFIX + "CONF_ENV_FILE") or f"{config_dir}/rabbitmq-env.conf")
    script = read_text(env_file)
    if script is not None:
        variables = _after_env_file(env_file, script, variables)
    variables = _text_only(variables)

    def setting(name: str) -> str:
        return variables.get(PREFIX + name, "").strip()

    def path(name: str, default: str) -> str:
        return os.path.abspath(setting(name) or default)

    long_names = setting("USE_LONGNAME").lower() in ("true", "1", "yes")
    node_name = qualify_node_name(setting("NODENAME") or "rabbit", long_names)
    data_base = path("MNESIA_BASE", _xdg_dir(variables, "XDG_DATA_HOME", ".local/share"))
    data_dir = path("MNESIA_DIR", f"{data_base}/{node_name}")
    log_base = path("LOG_BASE", _xdg_dir(variables, "XDG_STATE_HOME", ".local/state"))
    log_file = os.path.normpath(os.path.join(log_base, setting("LOGS") or f"{node_name}.log"))
    return Environment(
        node_name=node_name,
        node_port=_node_port(setting("NODE_PORT")),
        node_ip_address="" if setting("NODE_IP_ADDRESS") == "auto" else setting("NODE_IP_ADDRESS"),
        data_dir=data_dir,
        log_file=None if setting("LOGS") in ("-", "-stderr") else log_file,
        log_base=log_base,
        pid_file=path("PID_FILE", f"{data_dir}.pid"),
        config_file=path("CONFIG_FILE", f"{config_dir}/rabbitmq"),
        config_files=path("CONFIG_FILES", f"{config_dir}/conf.d"),
        advanced_config_file=path("ADVANCED_CONFIG_FILE", f"{config_dir}/advanced.config"),
        enabled_plugins_file=path("ENABLED_PLUGINS_FILE", f"{config_dir}/enabled_plugins"),
        variables=variables,
    )


def qualify_node_name(name: str, long_names: bool = False) -> str:
    """Give a bare name this host's. Raises ConfigError if it cannot name a node and its directory."""
    host = os.uname().nodename
    full_name = name if "@" in name else f"{name}@{host if long_names else host.partition('.')[0]}"
    if len(full_name) > NODE_NAME_LENGTH_MAX or not re.fullmatch(r"\w[\w.-]*@[\w.:-]+", full_name, re.ASCII):
        raise ConfigError(
            f"{quoted(name)} is not a node name: write name or name@host, "
            f"in at most {NODE_NAME_LENGTH_MAX} letters, digits, '_', '-' and '.'"
        )
    return full_name


def split_node_address(text: str, long_names: bool = False) -> tuple[str, int | None]:
    """The full name in name, name@host or name@host:port, and the link port if there is one."""
    if (found := re.fullmatch(r"([^:]+@[^:]+):([0-9]{1,5})", text)) and 0 < int(found[2]) <= 65535:
        return qualify_node_name(found[1]), int(found[2])
    return qualify_node_name(text, long_names), None


def control_socket_path(node_name: str) -> str:
    """Where this user's node of that name listens for commands. Makes the directory if need be.

    It is not under XDG_RUNTIME_DIR, TMPDIR or HOME, on which a shell, cron and systemd disagree.
    Raises ConfigError if the directory is not this user's alone.
    """
    directory = _run_dir(os.geteuid())
    try:
        os.makedirs(directory, mode=0o700, exist_ok=True)
    except OSError as error:
        raise ConfigError(
            f"cannot make the run directory {directory}: {error.strerror}; LEVERET_RUN_DIR chooses another"
        ) from error
    if not _is_private(directory, os.geteuid()):
        raise ConfigError(
            f"the run directory {directory} must be a directory of mode 700 that belongs to "
            f"user {os.geteuid()}; remove it, or choose another with LEVERET_RUN_DIR"
        )
    return _socket_in(directory, node_name)


def log_socket_path(node_name: str) -> str:
    """Where the node's processes send the records for amq.rabbitmq.log."""
    return control_socket_path(node_name).removesuffix("sock") + "logs"


def find_control_socket(node_name: str) -> str:
    """The socket for a command to connect to: the user's own, or under sudo the service account's."""
    if os.geteuid() == 0:
        for uid in (0, *_service_uids()):
            directory = _run_dir(uid)
            if _is_private(directory, uid) and os.path.exists(path := _socket_in(directory, node_name)):
                return path
    return control_socket_path(node_name)


def _service_uids() -> list[int]:
    uids = []
    for user in _SERVICE_USERS:
        try:
            uids.append(pwd.getpwnam(user).pw_uid)
        except KeyError:
            continue
    return uids


def _run_dir(uid: int) -> str:
    return os.path.abspath(os.environ.get("LEVERET_RUN_DIR") or f"/tmp/leveret-{uid}")


def _is_private(directory: str, uid: int) -> bool:
    try:
        status = os.lstat(directory)
    except OSError:
        return False
    return stat.S_ISDIR(status.st_mode) and status.st_uid == uid and not status.st_mode & 0o077


def _socket_in(directory: str, node_name: str) -> str:
    node_name = qualify_node_name(node_name)
    path = f"{directory}/{node_name}.sock"
    if len(os.fsencode(path)) > _SOCKET_PATH_SIZE_MAX:
        import hashlib

        path = f"{directory}/{hashlib.sha256(node_name.encode()).hexdigest()[:16]}.sock"
    if len(os.fsencode(path)) > _SOCKET_PATH_SIZE_MAX:
        raise ConfigError(f"LEVERET_RUN_DIR is too long to hold a socket (85 bytes at most): {directory}")
    return path


def _after_env_file(path: str, script: str, before: dict[str, str]) -> dict[str, str]:
    from broker.config.env_file import run_env_file

    after = run_env_file(path, script, before)
    assigned = set(re.findall(r"(?m)^[^#\n]*?\b(\w+)=", script)) & after.keys()
    for name in _NAMES:
        # A name without the prefix counts only if the script set it, and yields to one with the prefix.
        if (name in assigned or after.get(name) != before.get(name)) and not after.get(PREFIX + name):
            after[PREFIX + name] = after.get(name, "")
    return after


def _text_only(variables: dict[str, str]) -> dict[str, str]:
    """Leave out other programs' binary values, which cannot be sent to a child process."""
    kept = {}
    for name, value in variables.items():
        try:
            (name + value).encode()
        except UnicodeEncodeError as error:
            if name.startswith(PREFIX):
                raise ConfigError("is not UTF-8 text", Origin(name)) from error
        else:
            kept[name] = value
    return kept


def _config_dir(variables: Mapping[str, str]) -> str:
    """The user's directory if it holds any configuration, else the system's if there is one."""
    own = _xdg_dir(variables, "XDG_CONFIG_HOME", ".config")
    system = variables.get("SYS_PREFIX", "") + "/etc/rabbitmq"
    in_use = any(os.path.exists(f"{own}/{entry}") for entry in _CONFIG_DIR_ENTRIES)
    return system if os.path.isdir(system) and not in_use else own


def _xdg_dir(variables: Mapping[str, str], name: str, below_home: str) -> str:
    base = variables.get(name, "")
    if not os.path.isabs(base):
        base = os.path.join(variables.get("HOME") or _account_home(), below_home)
    return os.path.join(base, "leveret")


def _account_home() -> str:
    try:
        return pwd.getpwuid(os.geteuid()).pw_dir
    except KeyError:  # A container may run under a user id that has no account.
        return "/"


def _node_port(text: str) -> int:
    if not text:
        return AMQP_PORT
    if not re.fullmatch(r"[0-9]{1,5}", text) or int(text) > 65535:
        raise ConfigError(f"{quoted(text)} is not a port (0 to 65535)", Origin(PREFIX + "NODE_PORT"))
    return int(text)
