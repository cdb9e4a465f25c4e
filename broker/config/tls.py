"""Turns ssl_options into a server's TLS context."""

import hashlib
import ssl
from collections import OrderedDict

from broker.config.errors import ConfigError
from broker.config.settings import SslOptions

VERSIONS = {"tlsv1.2": ssl.TLSVersion.TLSv1_2, "tlsv1.3": ssl.TLSVersion.TLSv1_3}
_REMEMBERED_CLIENTS_MAX = 32_768  # More than the sessions that OpenSSL keeps.


class OptionError(ConfigError):
    def __init__(self, key: str, cause: str) -> None:
        super().__init__(f"{key}: {cause}")
        self.option = key.rpartition(".")[2]


def is_tls13_suite(cipher: str) -> bool:
    return cipher.startswith(("TLS_AES_", "TLS_CHACHA20_"))


def server_context(options: SslOptions, section: str = "ssl_options") -> ssl.SSLContext:
    """Raises ConfigError naming the key, under `section`, that is at fault.

    `depth` is enforced on connections made with `wrap_bio`, as the broker's and trio's are.
    """
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    # Each process has its own ticket key, so a ticket would seldom be of use.
    context.options |= ssl.OP_NO_RENEGOTIATION | ssl.OP_NO_TICKET
    context.num_tickets = 0
    if not options.honor_cipher_order:
        context.options &= ~ssl.OP_CIPHER_SERVER_PREFERENCE
    _choose_protocols(context, options, section)
    _load_identity(context, options, section)
    _trust_clients(context, options, section)
    if options.dhfile:
        _require_readable(options.dhfile, f"{section}.dhfile")
        try:
            context.load_dh_params(options.dhfile)
        except ssl.SSLError as error:
            raise OptionError(
                f"{section}.dhfile", f"{options.dhfile} holds no usable DH parameters"
            ) from error
    return context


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


def _load_identity(context: ssl.SSLContext, options: SslOptions, section: str) -> None:
    if not options.certfile:
        raise OptionError(f"{section}.certfile", "a TLS listener needs a certificate and its key")
    keyfile = options.keyfile or options.certfile
    _require_readable(options.certfile, f"{section}.certfile")
    _require_readable(keyfile, f"{section}.keyfile")
    _load_certificates(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), options.certfile, f"{section}.certfile")
    key_is_encrypted = False

    # Without a callback, OpenSSL would wait for a password on the terminal.
    def password() -> str:
        nonlocal key_is_encrypted
        key_is_encrypted = True
        if options.password is None:
            raise OptionError(f"{section}.keyfile", f"{keyfile} is encrypted; set {section}.password")
        return options.password

    try:
        context.load_cert_chain(options.certfile, keyfile, password)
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


def _trust_clients(context: ssl.SSLContext, options: SslOptions, section: str) -> None:
    # OpenSSL also completes the server's own chain from these.
    if options.cacertfile:
        _require_readable(options.cacertfile, f"{section}.cacertfile")
        _load_certificates(context, options.cacertfile, f"{section}.cacertfile")
    if options.verify != "verify_peer":
        return
    if not options.cacertfile:
        raise OptionError(f"{section}.verify", f"verify_peer needs {section}.cacertfile")
    context.verify_mode = ssl.CERT_REQUIRED if options.fail_if_no_peer_cert else ssl.CERT_OPTIONAL
    context.sslobject_class = _limiting_depth(options.depth)


def _limiting_depth(depth: int) -> type[ssl.SSLObject]:
    """Python has no setting for the depth, so it is checked once the handshake is done."""
    # A resumed session comes with no chain, and may be one that was refused here.
    accepted: OrderedDict[bytes, None] = OrderedDict()

    class DepthLimited(ssl.SSLObject):
        def do_handshake(self) -> None:
            super().do_handshake()
            certificate = self.getpeercert(binary_form=True)
            if certificate is None:
                return
            fingerprint = hashlib.sha256(certificate).digest()
            chain = self._sslobj.get_verified_chain()  # type: ignore[attr-defined]  # Public from 3.13.
            # Neither the client's own certificate nor the root counts.
            is_allowed = len(chain) - 2 <= depth if chain else fingerprint in accepted
            if not is_allowed:
                raise ssl.SSLCertVerificationError(
                    ssl.SSL_ERROR_SSL, f"the client's certificate chain is longer than depth {depth} allows"
                )
            accepted[fingerprint] = None
            accepted.move_to_end(fingerprint)
            if len(accepted) > _REMEMBERED_CLIENTS_MAX:
                accepted.popitem(last=False)

    return DepthLimited


def _require_readable(path: str, key: str) -> None:
    try:
        with open(path, "rb"):
            pass
    except OSError as error:
        raise OptionError(key, f"cannot read {path}: {error.strerror}") from error


def _load_certificates(context: ssl.SSLContext, path: str, key: str) -> None:
    try:
        context.load_verify_locations(path)
    except ssl.SSLError as error:
        raise OptionError(key, f"{path} holds no certificate in PEM format") from error
