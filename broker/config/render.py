"""Effective settings as Erlang terms, for the commands `environment` and `eval`. Secrets are hidden."""

from typing import Any

from broker.config.settings import HttpListener, Settings
from broker.config.table import TABLE
from broker.config.terms import Atom, Term, format_term

_Tree = dict[str, Any]


def render_environment(settings: Settings) -> str:
    """Every application's settings, one {key,value} a line, in the shape of advanced.config."""
    applications = sorted(_applications(settings).items())
    blocks = [f"{{{name},\n     {_render_pairs(pairs, indent=5)}}}" for name, pairs in applications]
    return "[" + ",\n ".join(blocks) + "]"


def get_env(settings: Settings, key: str, application: str = "rabbit") -> str:
    """What `application:get_env(Application, Key).` prints: {ok,Value} or undefined."""
    pairs = _applications(settings).get(application, {})
    return format_term((Atom("ok"), _as_term(pairs[key])) if key in pairs else None)


def get_all_env(settings: Settings, application: str) -> str:
    return _render_pairs(_applications(settings).get(application, {}), indent=0)


def field_value(section: Any, field: str) -> Any:
    """The value at a dotted path of structs and dictionaries."""
    for name in field.split("."):
        section = section.get(name) if isinstance(section, dict) else getattr(section, name)
    return section


def _applications(settings: Settings) -> dict[str, _Tree]:
    tree: _Tree = {}
    # Of two rows for one field, the later has RabbitMQ's own spelling.
    for field, setting in {row.field: row for row in TABLE if row.classic}.items():
        value = None if field.startswith("~") else field_value(settings, field)
        if value is not None and (value != "" or not field.startswith("log.")):
            _put(tree, setting.classic[0], setting.kind.to_term(value))
    _put(tree, "rabbit.auth_backends", [Atom("rabbit_auth_backend_internal")])
    if settings.ssl_options.verify != "verify_peer":
        del tree["rabbit"]["ssl_options"]["fail_if_no_peer_cert"]
    if settings.log.file is None:
        _put(tree, "rabbit.log.file.file", False)
    for plugin, section in (("management", settings.management), ("prometheus", settings.prometheus)):
        application = f"rabbitmq_{plugin}"
        for listener in section.listeners:
            name = "ssl_config" if listener.ssl_options else "tcp_config"
            _put(tree, f"{application}.{name}", _listener_options(listener))
        if application not in settings.plugins.running:
            del tree[application]
    return tree


def _listener_options(listener: HttpListener) -> _Tree:
    options: _Tree = {"ip": listener.host or "auto", "port": listener.port}
    if listener.ssl_options:
        options |= _applications(Settings(ssl_options=listener.ssl_options))["rabbit"]["ssl_options"]
    return options


def _put(tree: _Tree, path: str, term: Term) -> None:
    *sections, key = path.split(".")
    for section in sections:
        tree = tree.setdefault(section, {})
    tree[key] = term


def _as_term(node: Any) -> Term:
    return [(Atom(key), _as_term(node[key])) for key in sorted(node)] if isinstance(node, dict) else node


def _render_pairs(pairs: _Tree, indent: int) -> str:
    return "[" + (",\n " + " " * indent).join(map(format_term, _as_term(pairs))) + "]"
