"""What a row of the settings table is, and the rows that every TLS listener has."""

from typing import NamedTuple

from broker.config.compound_kinds import ListOf
from broker.config.kinds import Choice, Flag, Integer, Kind, Only, Path, Secret, Text


class Setting(NamedTuple):
    # Where the value goes in `Settings`. One that starts with "~" is for `resolve` to work on.
    field: str
    kind: Kind
    keys: tuple[str, ...]  # In rabbitmq.conf. A word in <> stands for any word.
    classic: tuple[str, ...]  # In Erlang terms, from the application down.
    meaning: str  # Empty for a second spelling that the reference covers under the first.


def row(field: str, kind: Kind, meaning: str, keys: str | None = None, classic: str | None = None) -> Setting:
    """Both spellings follow the field unless given. Several are separated by spaces."""
    name = field.lstrip("~")
    classic = f"rabbit.{name}" if classic is None else classic
    return Setting(
        field, kind, tuple((name if keys is None else keys).split()), tuple(classic.split()), meaning
    )


FLAG = Flag()
PATH = Path()
TLS_VERSIONS = ListOf(Choice("tlsv1.3", "tlsv1.2", "tlsv1.1", "tlsv1", "sslv3"))
TLS_VERSIONS.description = "tlsv1.3, tlsv1.2"
INTERNAL_BACKEND = Only(
    "Leveret has only the internal backend, and will not start without the one configured here",
    "internal",
    "rabbit_auth_backend_internal",
)


def tls_rows(field: str, key: str, classic: str, *, documented: bool = False) -> list[Setting]:
    inline = Only("give this in a file: certfile, keyfile, cacertfile or dhfile")
    revocation = Only("Leveret cannot check revocation lists, and would let revoked clients in", "false")
    options: list[tuple[str, Kind, str]] = [
        ("certfile", PATH, "The server's certificate, and any intermediates, in PEM format."),
        ("keyfile", PATH, "Its private key, unless that is in the same file."),
        ("password", Secret(), "Opens an encrypted key."),
        ("cacertfile", PATH, "The authorities that sign clients' certificates."),
        ("verify", Choice("verify_none", "verify_peer"), "Whether clients are asked for a certificate."),
        ("fail_if_no_peer_cert", FLAG, "With ``verify_peer``, refuse a client that has none."),
        ("depth", Integer(0, 255), "The most intermediate certificates in a client's chain."),
        ("versions.<n>", TLS_VERSIONS, "Older versions are never offered."),
        (
            "ciphers.<n>",
            ListOf(Text(str)),
            "OpenSSL's names, best first. Naming any TLS 1.3 suite allows all of OpenSSL's.",
        ),
        ("honor_cipher_order", FLAG, "Prefer the server's order to the client's."),
        ("reuse_sessions", FLAG, "Let a TLS 1.2 client resume its session."),
        ("dhfile", PATH, "Parameters for the DHE ciphers."),
        ("crl_check", revocation, "Revocation lists are not supported."),
        *((name, inline, "") for name in ("cert", "key.<type>", "dh", "cacerts.<n>")),
    ]
    rows = []
    for spelling, kind, meaning in options:
        name = spelling.partition(".")[0]
        target = f"~{key}.{name}" if isinstance(kind, Only) else f"{field}.{name}"
        paths = " ".join(f"{path}.{name}" for path in classic.split())
        rows.append(row(target, kind, meaning if documented else "", f"{key}.{spelling}", paths))
    return rows
