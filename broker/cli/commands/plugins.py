"""leveret-plugins."""

from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

import click

from broker import PACKAGE_DIRECTORY, VERSION
from broker.cli.framework import PLUGINS, command
from broker.cli.output import Row, show_message, show_value
from broker.cli.session import Exit, Failure, NodeDown, Session
from broker.config.errors import suggestion

if TYPE_CHECKING:
    from broker.config.settings import Plugins


class _State:
    """The enabled_plugins file, and what runs if the node does."""

    def __init__(self, session: Session, *, online: bool = False, offline: bool = False) -> None:
        if online and offline:
            raise click.UsageError("give --online or --offline, not both")
        self.path = session.environment.enabled_plugins_file
        self.is_fixed = "RABBITMQ_ENABLED_PLUGINS" in session.environment.variables
        self.running: list[str] | None = None
        try:
            if not offline:
                answer = session.call("list_plugins")
                self.path, self.running, self.is_fixed = answer["file"], answer["running"], answer["fixed"]
        except NodeDown:
            if online:
                raise

    def listed(self) -> "Plugins":
        from broker.config import plugins, settings

        enabled = plugins.read_enabled_plugins(self.path)
        return settings.Plugins() if enabled is None else plugins.with_dependencies(enabled)


def _modes(function: Callable[..., None]) -> Callable[..., None]:
    function = click.option("--offline", is_flag=True, help="Only edit the file.")(function)
    return click.option("--online", is_flag=True, help="Fail unless the node runs.")(function)


@command(PLUGINS, name="list")
@click.argument("pattern", default="")
@click.option("-E", "--enabled", is_flag=True, help="Only those that are enabled explicitly.")
@click.option("-e", "--implicitly-enabled", is_flag=True, help="Only those, and what they need.")
@click.option("-m", "--minimal", is_flag=True, help="Only names.")
@click.option("-v", "--verbose", is_flag=True, help="With what each one needs.")
def list_plugins(
    session: Session, pattern: str, enabled: bool, implicitly_enabled: bool, minimal: bool, verbose: bool
) -> None:
    """List the plugins that Leveret has. E is enabled, e is needed by another, and * is running."""
    from broker.config.plugins import AVAILABLE
    from broker.definitions import patterns

    patterns.check(pattern)
    session.banner(f'Listing plugins with pattern "{pattern or ".*"}" ...')
    state = _State(session)
    listed = state.listed()
    _warn_of_absent(session, listed.enabled)
    shown = listed.running if implicitly_enabled else listed.enabled if enabled else AVAILABLE
    names = sorted(name for name in AVAILABLE if name in shown and patterns.matches(pattern, name))
    rows: list[Row] = []
    lines = []
    for name in names:
        mark = "E" if name in listed.enabled else "e" if name in listed.running else " "
        running = name in (state.running or ())
        word = {"E": "enabled", "e": "implicit", " ": "not_enabled"}[mark]
        row = {"name": name, "enabled": word, "running": running, "version": VERSION}
        row |= {"running_version": VERSION} if running else {}
        line = f"[{mark}{'*' if running else ' '}] {name}"
        if minimal:
            rows.append({"name": name})
            lines.append(name)
        elif verbose:
            rows.append(row | {"dependencies": list(AVAILABLE[name])})
            lines += [
                line,
                f"     Version:      {VERSION}",
                f"     Dependencies: [{','.join(AVAILABLE[name])}]",
            ]
        else:
            rows.append(row)
            lines.append(f"{line:<{5 + max(map(len, names))}} {VERSION}")
    if session.has_banner and not minimal:
        status = (
            f"* = running on {session.node}"
            if state.running is not None
            else f"[{session.node} is not running]"
        )
        lines[:0] = [
            " Configured: E = explicitly enabled; e = implicitly enabled",
            f" | Status: {status}",
            " |/",
        ]
    listing = {
        "status": "node_down" if state.running is None else "running",
        "format": "minimal" if minimal else "verbose" if verbose else "normal",
        "plugins": rows,
    }
    show_value(session, listing, *lines)


@command(PLUGINS)
@_modes
def directories(session: Session, **modes: bool) -> None:
    """Show where the enabled_plugins file is. The plugins themselves are part of Leveret's package."""
    session.banner(f"Listing plugin directories used by node {session.node}")
    path = _State(session, **modes).path
    show_value(
        session,
        {
            "plugins_dir": PACKAGE_DIRECTORY,
            "plugins_expand_dir": PACKAGE_DIRECTORY,
            "enabled_plugins_file": path,
        },
        f"Plugin archives directory: {PACKAGE_DIRECTORY}",
        f"Plugin expansion directory: {PACKAGE_DIRECTORY}",
        f"Enabled plugins file: {path}",
    )


def _warn_of_absent(session: Session, names: Collection[str]) -> None:
    from broker.config.plugins import AVAILABLE

    for name in sorted(set(names) - AVAILABLE.keys()):
        session.warn(f"{name} is listed in enabled_plugins, but Leveret does not have it")


def _require_known(names: Collection[str]) -> None:
    from broker.config.plugins import AVAILABLE

    for name in names:
        if name not in AVAILABLE:
            raise Failure(
                Exit.SOFTWARE,
                f"plugins_not_found: Leveret has no plugin {name}{suggestion(name, AVAILABLE, 0.85)}",
            )


def _change(session: Session, state: _State, names: Collection[str]) -> None:
    from broker.config import plugins

    if state.is_fixed:
        raise Failure(Exit.CONFIG, "RABBITMQ_ENABLED_PLUGINS is set, and overrides the enabled_plugins file")
    before, after = state.listed(), plugins.with_dependencies(names)
    plugins.write_enabled_plugins(state.path, names)
    _warn_of_absent(session, names)
    if state.running is not None:
        session.call("reload_plugins")
    # Management that was on only by default opens to other hosts once it is enabled, which is a change.
    started = sorted(after.running - (frozenset() if before.by_default else before.running))
    _show_change(session, state, sorted(after.running), started, sorted(before.running - after.running))


def _show_change(
    session: Session, state: _State, configured: list[str], started: list[str], stopped: list[str]
) -> None:
    lines = []
    for verb, changed in (("enabled", started), ("disabled", stopped)):
        if changed:
            lines += [f"The following plugins have been {verb}:", *(f"  {name}" for name in changed)]
    if lines and state.running is None:
        lines.append("Offline change; changes will take effect at broker restart.")
    outcome = {
        "mode": "offline" if state.running is None else "online",
        "enabled": started,
        "disabled": stopped,
        "set": configured,
        **({} if state.running is None else {"started": started, "stopped": stopped}),
    }
    if not session.silent:
        show_value(
            session,
            [configured, outcome],
            "The following plugins have been configured:"
            if configured
            else "All plugins have been disabled.",
            *(f"  {name}" for name in configured),
            f"Applying plugin configuration to {session.node}...",
            *(lines or ["Plugin configuration unchanged."]),
        )


def _named(names: tuple[str, ...], everything: bool, all_names: Collection[str]) -> set[str]:
    if bool(names) == everything:
        raise click.UsageError("name plugins, or give --all")
    return set(names or all_names)


@command(PLUGINS)
@click.argument("names", nargs=-1)
@click.option("--all", "everything", is_flag=True, help="Every plugin.")
@_modes
def enable(session: Session, names: tuple[str, ...], everything: bool, **modes: bool) -> None:
    """Enable plugins, at once if the node runs."""
    from broker.config.plugins import AVAILABLE

    chosen = _named(names, everything, AVAILABLE)
    session.banner(f"Enabling plugins on node {session.node}:", *sorted(chosen))
    _require_known(chosen)
    state = _State(session, **modes)
    listed = state.listed()
    # Writing the default into the file would open management to other hosts unasked.
    _change(session, state, chosen if listed.by_default else chosen | listed.enabled)
    if listed.by_default and not listed.enabled <= chosen:
        session.warn("rabbitmq_management ran only because no plugins were listed; enable it to keep it")


@command(PLUGINS)
@click.argument("names", nargs=-1)
@click.option("--all", "everything", is_flag=True, help="Every plugin.")
@_modes
def disable(session: Session, names: tuple[str, ...], everything: bool, **modes: bool) -> None:
    """Disable plugins and those that need them, at once if the node runs."""
    from broker.config.plugins import with_dependencies

    state = _State(session, **modes)
    listed = state.listed()
    chosen = _named(names, everything, listed.enabled)
    session.banner(f"Disabling plugins on node {session.node}:", *sorted(chosen))
    kept = {name for name in listed.enabled - chosen if not with_dependencies([name]).running & chosen}
    if kept != listed.enabled:
        _change(session, state, kept)
    else:
        _show_change(session, state, sorted(listed.running), [], [])


@command(PLUGINS, name="set")
@click.argument("names", nargs=-1)
@_modes
def set_plugins(session: Session, names: tuple[str, ...], **modes: bool) -> None:
    """Enable these plugins and no others."""
    session.banner(f"Enabling plugins on node {session.node}:", *names)
    _require_known(names)
    _change(session, _State(session, **modes), names)


@command(PLUGINS)
@click.argument("names", nargs=-1, required=True)
@_modes
def is_enabled(session: Session, names: tuple[str, ...], online: bool, offline: bool) -> None:
    """Check that plugins run, or with --offline that they are enabled."""
    session.banner(f"Asking if these plugins are enabled on node {session.node}: {', '.join(names)}")
    state = _State(session, online=online or not offline, offline=offline)
    enabled = state.listed().running if state.running is None else state.running
    if missing := [name for name in names if name not in enabled]:
        raise Failure(Exit.UNAVAILABLE, f"not enabled on node {session.node}: {', '.join(missing)}")
    verb = "Plugin {} is" if len(names) == 1 else "Plugins {} are"
    show_message(session, f"{verb.format(', '.join(names))} enabled on node {session.node}")
