"""Turns ssl_options, and what their files hold, into TLS contexts."""

import contextlib
import hashlib
import ssl
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from broker.config import certificates
from broker.config.settings import SslOptions
from broker.config.tls_files import OptionError, TlsFiles, read_files

VERSIONS = {"tlsv1.2": ssl.TLSVersion.TLSv1_2, "tlsv1.3": ssl.TLSVersion.TLSv1_3}
_REMEMBERED_CLIENTS_MAX = 32_768  # More than the sessions that OpenSSL keeps.


def is_tls13_suite(cipher: str) -> bool:
    return cipher.startswith(("TLS_AES_", "TLS_CHACHA20_"))


def server_context(files: TlsFiles, section: str = "ssl_options") -> ssl.SSLContext:
    """Raises OptionError naming the key, under `section`, that is at fault.

    `depth` is enforced on connections made with `wrap_bio`, as the broker's and trio's are.
    """
    options, context = files.options, ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    # Each process has its own ticket key, so a ticket would seldom be of use.
    context.options |= ssl.OP_NO_RENEGOTIATION | ssl.OP_NO_TICKET
    context.num_tickets = 0
    if not options.honor_cipher_order:
        context.options &= ~ssl.OP_CIPHER_SERVER_PREFERENCE
    _choose_protocols(context, options, section)
    _load_identity(context, files, section)
    _trust_clients(context, files, section)
    if options.dhfile:
        try:
            with files.opened(options.dhfile) as path:
                context.load_dh_params(path)
        except ssl.SSLError as error:
            raise OptionError(
                f"{section}.dhfile", f"{options.dhfile} holds no usable DH parameters"
            ) from error
    return context


def client_context(options: SslOptions, section: str) -> ssl.SSLContext:
    """From the files as they are now. Raises OptionError."""
    files, context = read_files(options, section), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    _choose_protocols(context, options, section)
    if options.certfile:
        _load_identity(context, files, section)
    if options.verify != "verify_peer":
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    elif options.cacertfile:
        _load_certificates(context, files, options.cacertfile, f"{section}.cacertfile")
    else:
        context.load_default_certs()
    return context


def verified_chain(connection: Any) -> list[Any]:
    """Of an SSLObject or SSLSocket, from the peer to the authority. Empty for a resumed session."""
    return connection._sslobj.get_verified_chain() or []  # Public from Python 3.13.


def check_depth(chain: list[Any], depth: int) -> None:
    """Python has no setting for it. Neither the peer's own certificate nor the root counts."""
    if len(chain) - 2 > depth:
        raise _refusal(f"the peer's certificate chain is longer than depth {depth} allows")


def _refusal(cause: str) -> ssl.SSLError:
    return ssl.SSLCertVerificationError(ssl.SSL_ERROR_SSL, cause)


def _choose_protocols(context: ssl.SSLContext, options: SslOptions, section: str) -> None:
    versions = {VERSIONS[name] for name in options.versions if name in VERSIONS}
    if not versions:
        raise OptionError(f"{section}.versions", "list tlsv1.2 or tlsv1.3; older versions are not offered")
    tls12_ciphers = [cipher for cipher in options.ciphers if not is_tls13_suite(cipher)]
    if tls12_ciphers:
        try:
            context.set_ciphers(":".join([*tls12_ciphers, "!aNULL", "!eNULL"]))
        except ssl.SSLError as error:
            raise OptionError(
                f"{section}.ciphers", f"OpenSSL has none of {', '.join(tls12_ciphers)}"
            ) from error
    # A version is offered only if the list leaves it a cipher suite.
    if options.ciphers and not tls12_ciphers:
        versions.discard(ssl.TLSVersion.TLSv1_2)
    if options.ciphers and len(tls12_ciphers) == len(options.ciphers):
        versions.discard(ssl.TLSVersion.TLSv1_3)
    if not versions:
        raise OptionError(f"{section}.ciphers", f"none of them works with {' or '.join(options.versions)}")
    context.minimum_version = min(versions)
    context.maximum_version = max(versions)


def _load_identity(context: ssl.SSLContext, files: TlsFiles, section: str) -> None:
    options = files.options
    if not options.certfile:
        raise OptionError(f"{section}.certfile", "a TLS listener needs a certificate and its key")
    keyfile = options.keyfile or options.certfile
    _load_certificates(
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), files, options.certfile, f"{section}.certfile"
    )
    key_is_encrypted = False

    # Without a callback, OpenSSL would wait for a password on the terminal.
    def password() -> str:
        nonlocal key_is_encrypted
        key_is_encrypted = True
        if options.password is None:
            raise OptionError(f"{section}.keyfile", f"{keyfile} is encrypted; set {section}.password")
        return options.password

    try:
        with files.opened(options.certfile) as chain, files.opened(keyfile) as key:
            context.load_cert_chain(chain, key, password)
    except (OSError, ValueError) as error:
        reason = getattr(error, "reason", None)
        if reason in ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            option, cause = "keyfile", f"{keyfile} is not the key of the certificate in {options.certfile}"
        elif reason in ("EE_KEY_TOO_SMALL", "CA_KEY_TOO_SMALL", "CA_MD_TOO_WEAK"):
            option, cause = "certfile", f"the key or signature of {options.certfile} is too weak ({reason})"
        elif key_is_encrypted:
            option, cause = "password", f"it does not open {keyfile}"
        else:
            option, cause = "keyfile", f"{keyfile} holds no private key in PEM format"
        raise OptionError(f"{section}.{option}", cause) from error


def _trust_clients(context: ssl.SSLContext, files: TlsFiles, section: str) -> None:
    options = files.options
    # OpenSSL also completes the server's own chain from these.
    if options.cacertfile:
        _load_certificates(context, files, options.cacertfile, f"{section}.cacertfile")
    if files.trust_store is not None:
        _trust_listed_clients(context, files)
    elif options.verify == "verify_peer":
        if not options.cacertfile:
            raise OptionError(f"{section}.verify", f"verify_peer needs {section}.cacertfile")
        context.verify_mode = ssl.CERT_REQUIRED if options.fail_if_no_peer_cert else ssl.CERT_OPTIONAL
        context.sslobject_class = _checking_chains(lambda chain: check_depth(chain, options.depth))


def _trust_listed_clients(context: ssl.SSLContext, files: TlsFiles) -> None:
    """As in RabbitMQ, each client needs a certificate that is listed, or else signed by an authority."""
    options = files.options
    authorities = {one.der for one in certificates.in_pem(files.contents.get(options.cacertfile or "", b""))}
    listed = set(load_trust_store(context, files).values())

    def check(chain: list[Any]) -> None:
        own, top = (ssl.PEM_cert_to_DER_cert(one.public_bytes()) for one in (chain[0], chain[-1]))
        if own in listed:
            return
        # To OpenSSL a listed certificate is an authority, but it vouches only for itself.
        if top not in authorities:
            raise _refusal("the client's certificate is not in the trust store, and its authority is unknown")
        check_depth(chain, options.depth)

    context.verify_mode = ssl.CERT_REQUIRED
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.sslobject_class = _checking_chains(check)


def load_trust_store(context: ssl.SSLContext, files: TlsFiles) -> dict[str, bytes]:
    """Returns the certificates by path. A stray file must not keep a removal from taking effect."""
    listed = {}
    for path, content in (files.trust_store or {}).items():
        with contextlib.suppress(ValueError, ssl.SSLError):
            first, *_ = certificates.in_pem(content)
            context.load_verify_locations(cadata=first.der)
            listed[path] = first.der
    return listed


def _checking_chains(check: Callable[[list[Any]], None]) -> type[ssl.SSLObject]:
    """Python has no hook within the handshake, so `check` comes right after it."""
    # A resumed session comes with no chain, and may be one that was refused here.
    accepted: OrderedDict[bytes, None] = OrderedDict()

    class Checked(ssl.SSLObject):
        def do_handshake(self) -> None:
            super().do_handshake()
            certificate = self.getpeercert(binary_form=True)
            if certificate is None:
                return
            fingerprint = hashlib.sha256(certificate).digest()
            if chain := verified_chain(self):
                check(chain)
            elif fingerprint not in accepted:
                raise _refusal("the client resumes a session that was refused")
            accepted[fingerprint] = None
            accepted.move_to_end(fingerprint)
            if len(accepted) > _REMEMBERED_CLIENTS_MAX:
                accepted.popitem(last=False)

    return Checked


def _load_certificates(context: ssl.SSLContext, files: TlsFiles, path: str, key: str) -> None:
    try:
        with files.opened(path) as copy:
            context.load_verify_locations(copy)
    except ssl.SSLError as error:
        raise OptionError(key, f"{path} holds no certificate in PEM format") from error
