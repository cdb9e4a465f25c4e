"""The certificates that the node serves, and what its OpenSSL can do."""

import time
from typing import Final

import click

from broker.cli.framework import DIAGNOSTICS, command
from broker.cli.output import Row, show_message, show_rows, show_value
from broker.cli.session import Exit, Failure, Session

UNIT_DAYS: Final = {"days": 1, "weeks": 7, "months": 365.25 / 12, "years": 365.25}
_FILES: Final = ("certfile", "cacertfile")
_LISTENER: Final = ("node", "port", "protocol", "interface")


def _date(seconds: int) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(seconds))


def _served(session: Session) -> list[Row]:
    listeners: list[Row] = session.call("list_certificates")
    for problem in {row["problem"] for row in listeners if row["problem"]}:
        session.warn(f"changed files do not load, so the earlier ones are served: {problem}")
    return listeners


def _in_file(listener: Row, option: str) -> list[Row]:
    return [one for one in listener["certificates"] if one["option"] == option]


@command(DIAGNOSTICS)
def certificates(session: Session) -> None:
    """Show the certificates that each TLS listener serves and trusts. No key is shown."""
    session.banner(f"Certificates of node {session.node} ...")
    listeners = _served(session)
    if not session.is_plain:
        rows = [
            row | {name: "".join(one["pem"] for one in _in_file(row, name)) for name in _FILES}
            for row in listeners
        ]
        return show_rows(session, rows, (*_LISTENER, *_FILES))
    for row in listeners:
        session.say("", "Interface: {interface}, port: {port}, protocol: {protocol}".format_map(row))
        for one in row["certificates"]:
            session.say(
                "",
                "{option}: {file}".format_map(one),
                f"Subject: {one['subject']}",
                f"Issuer: {one['issuer']}",
                f"Serial number: {one['serial_number']}",
                f"Valid from {_date(one['not_before'])} to {_date(one['not_after'])} UTC",
                *one["pem"].splitlines(),
            )


@command(DIAGNOSTICS)
@click.option("--within", type=click.IntRange(0, 10**9), default=4, help="How many units. Default: 4.")
@click.option("--unit", type=click.Choice(list(UNIT_DAYS), False), default="weeks", help="Default: weeks.")
def check_certificate_expiration(session: Session, within: int, unit: str) -> None:
    """Fail if a certificate that is served or trusted expires soon."""
    session.banner(f"Checking certificate expiration for all certificates on node {session.node} ...")
    deadline = time.time() + within * UNIT_DAYS[unit] * 86_400
    period = f"{within} {unit.removesuffix('s') if within == 1 else unit}"
    expired: list[Row] = []
    causes: dict[str, None] = {}
    for row in _served(session):
        if ending := [one for one in row["certificates"] if one["not_after"] <= deadline]:
            dates = {
                f"{name}_expires_on": [_date(one["not_after"]) for one in ending if one["option"] == name]
                for name in _FILES
            }
            expired.append({key: row[key] for key in (*_LISTENER, *_FILES)} | dates)
            causes |= {
                f"{one['subject']} in {one['file']} on {_date(one['not_after'])} UTC": None for one in ending
            }
    if expired:
        raise Failure(
            Exit.UNAVAILABLE, f"certificates expire within {period}: {'; '.join(causes)}", expired=expired
        )
    show_message(session, f"No certificates are expiring within {period}.")


@command(DIAGNOSTICS)
def tls_versions(session: Session) -> None:
    """List the TLS versions that the node can offer."""
    session.banner("Listing all TLS versions supported by the runtime...")
    versions = session.call("describe_openssl")["versions"]
    show_value(session, {"versions": versions}, *versions)


@command(DIAGNOSTICS)
@click.option("--all", "all_ciphers", is_flag=True, help="Also those that ssl_options.ciphers must name.")
@click.option(
    "--format", type=click.Choice(["openssl"], False), expose_value=False, help="How they are named."
)
def cipher_suites(session: Session, all_ciphers: bool) -> None:
    """List the cipher suites that the node offers by default."""
    session.banner("Listing available cipher suites in OpenSSL format")
    ciphers = session.call("describe_openssl", all_ciphers=all_ciphers)["ciphers"]
    show_value(session, ciphers, *ciphers)
