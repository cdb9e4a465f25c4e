"""A certificate must name the same user as in RabbitMQ, or imported users cannot log in."""

import ssl
import subprocess
from datetime import UTC, datetime

import pika
import pytest
import trustme
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.name import _ASN1Type as Type
from cryptography.x509.oid import NameOID as Oid

from broker.config.certificates import Certificate
from tests.support.operations import perform
from tests.support.rabbitmq import ONE_QUIET_SCHEDULER, rabbitmq_prefix

KEY = ec.generate_private_key(ec.SECP256R1())
PRINCIPAL = x509.ObjectIdentifier("1.3.6.1.4.1.311.20.2.3")
PRIVATE = x509.ObjectIdentifier("2.999.70000.1")


def one(oid, value, kind=None):
    return [[(oid, value, kind)]]


SUBJECTS = [
    (one(Oid.SERIAL_NUMBER, "42"), "SERIALNUMBER=42"),
    (one(Oid.TITLE, "Dr"), "TITLE=Dr"),
    (one(Oid.STREET_ADDRESS, "1 High St"), "2.5.4.9=1 High St"),
    (one(Oid.POSTAL_CODE, "N1", Type.PrintableString), "2.5.4.17=N1"),
    (one(Oid.INITIALS, "JD"), "INITIALS=JD"),
    (one(Oid.GENERATION_QUALIFIER, "III"), "GENERATIONQUALIFIER=III"),
    (one(Oid.PSEUDONYM, "Boz"), "PSEUDONYM=Boz"),
    (one(Oid.DN_QUALIFIER, "q"), "2.5.4.46=q"),
    (one(Oid.EMAIL_ADDRESS, "a@b.example"), "EMAILADDRESS=a@b.example"),
    (one(Oid.USER_ID, "jd"), "UID=jd"),
    (one(Oid.BUSINESS_CATEGORY, "Shop"), "2.5.4.15=Shop"),
    (one(Oid.JURISDICTION_COUNTRY_NAME, "GB"), "1.3.6.1.4.1.311.60.2.1.3=GB"),
    (one(PRIVATE, "é"), r"2.999.70000.1=\C3\A9"),
    (one(Oid.ORGANIZATION_NAME, "Müller"), r"O=M\C3\BCller"),
    (one(Oid.ORGANIZATION_NAME, "Müller €", Type.BMPString), r"O=M\C3\BCller \E2\82\AC"),
    (one(Oid.ORGANIZATION_NAME, "Mü", Type.UniversalString), r"O=M\C3\BC"),
    (one(Oid.ORGANIZATION_NAME, "ü", Type.T61String), r"O=\C3\83\C2\BC"),  # Each byte counts as Latin-1.
    (one(Oid.COMMON_NAME, '#a,b+c"d\\e<f>g;h=i# '), r"CN=\#a\,b\+c\"d\\e\<f\>g\;h=i#\ "),
    (one(Oid.COMMON_NAME, " a~\t\x7f}  "), r"CN=\ a\7E\09\7F} \ "),
    (one(Oid.COMMON_NAME, "a \n"), r"CN=a \0A"),
    (one(Oid.COMMON_NAME, " "), r"CN=\ "),
    (one(Oid.USER_ID, "jd", Type.IA5String), r"UID=\<\<22\,2\,106\,100\>\>"),
    (one(Oid.INN, "12", Type.NumericString), r"1.2.643.3.131.1.1=\<\<18\,2\,49\,50\>\>"),
    (
        [
            *one(Oid.COUNTRY_NAME, "GB"),
            *one(Oid.DOMAIN_COMPONENT, "shop"),
            *one(Oid.STATE_OR_PROVINCE_NAME, "Kent"),
            *one(Oid.LOCALITY_NAME, "Deal"),
            [
                (Oid.GIVEN_NAME, "Jo", None),
                (Oid.SURNAME, "Do", None),
                (Oid.ORGANIZATIONAL_UNIT_NAME, "x", None),
            ],
        ],
        "OU=x+SN=Do+GIVENNAME=Jo,L=Deal,ST=Kent,DC=shop,C=GB",
    ),
]


def certificate(parts, *alternative_names, authority=None):
    name = x509.Name(
        x509.RelativeDistinguishedName(x509.NameAttribute(*one) for one in part) for part in parts
    )
    issuer, key = name, KEY
    if authority:
        issuer = x509.load_pem_x509_certificate(authority.cert_pem.bytes()).subject
        key = serialization.load_pem_private_key(authority.private_key_pem.bytes(), None)
    dates = (datetime(1999, 1, 2, tzinfo=UTC), datetime(2100, 3, 4, tzinfo=UTC))
    builder = x509.CertificateBuilder(issuer, name, KEY.public_key(), 0xF00D, *dates)
    if alternative_names:
        builder = builder.add_extension(x509.SubjectAlternativeName(alternative_names), critical=False)
    return builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.DER)


@pytest.mark.parametrize(("parts", "spelling"), SUBJECTS)
def test_a_subject_is_spelled_as_in_rabbitmq(parts, spelling):
    assert Certificate(certificate(parts)).subject == spelling


def test_rabbitmq_spells_every_attribute_and_string_type_alike(tmp_path):
    prefix = rabbitmq_prefix()
    oids = [oid for name, oid in vars(Oid).items() if name.isupper() and "COUNTRY" not in name]
    subjects = [parts for parts, _ in SUBJECTS]
    subjects += [one(oid, "a b") for oid in oids if oid != Oid.X500_UNIQUE_IDENTIFIER]
    subjects += [one(Oid.X500_UNIQUE_IDENTIFIER, b"\0id", Type.BitString)]
    subjects += [
        one(Oid.UNSTRUCTURED_NAME, ("host.example" * 9)[:size], Type.IA5String) for size in range(10, 99)
    ]
    subjects += [one(PRIVATE, "1" * size, Type.NumericString) for size in range(20, 60)]
    certificates = [certificate(parts) for parts in subjects]
    (tmp_path / "in").write_text(" ".join(one.hex() for one in certificates))
    program = """{ok, In} = file:read_file("in"),
        Certificates = [binary:decode_hex(C) || C <- string:lexemes(In, " ")],
        [io:format("~ts~n", [rabbit_cert_info:subject(C)]) || C <- Certificates], halt()."""
    common = next(prefix.glob("lib/rabbitmq/plugins/rabbit_common-*/ebin"))
    command = [prefix / "bin/erl", *ONE_QUIET_SCHEDULER.split(), "-noshell", "-pa", common, "-eval", program]
    theirs = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert [Certificate(one).subject for one in certificates] == theirs.splitlines()


def test_dates_are_read_in_both_of_their_forms():
    read = Certificate(certificate(one(Oid.COMMON_NAME, "a")))
    assert [end.isoformat() for end in read.validity] == [
        "1999-01-02T00:00:00+00:00",
        "2100-03-04T00:00:00+00:00",
    ]
    assert read.serial_number == "F00D"


BY_OTHER_NAME = "ssl_cert_login_from = subject_alternative_name\nssl_cert_login_san_type = other_name\n"


@pytest.mark.parametrize(
    ("config", "user"),
    [
        ("", r"SERIALNUMBER=42,CN=J\C3\BCrgen"),
        ("ssl_cert_login_from = common_name", "Jürgen"),
        (BY_OTHER_NAME, "jü@shop"),
        (BY_OTHER_NAME + "ssl_cert_login_san_index = 2", "till"),
    ],
)
def test_the_user_whom_rabbitmq_would_take_logs_in(make_node, tmp_path, config, user):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    others = [
        x509.OtherName(PRINCIPAL, value)
        for value in (b"\x0c\x08" + "jü@shop".encode(), b"\x02\x01\x07", b"\x13\x04till")
    ]
    parts = one(Oid.COMMON_NAME, "Jürgen") + one(Oid.SERIAL_NUMBER, "42")
    der = certificate(parts, x509.DNSName("till.example"), *others, authority=authority)
    key = KEY.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    (tmp_path / "client.pem").write_text(key.decode() + ssl.DER_cert_to_PEM_cert(der))
    node = make_node(workers=1)
    with node.config_file.open("a") as file:
        file.write(
            f"listeners.tcp = none\nlisteners.ssl.1 = 127.0.0.1:{node.port}\n"
            "ssl_options.verify = verify_peer\n"
            f"ssl_options.cacertfile = {tmp_path}/ca.pem\nssl_options.certfile = {tmp_path}/server.pem\n"
            f"auth_mechanisms.1 = EXTERNAL\n{config}\n"
        )
    node.start()
    context = ssl.create_default_context(cafile=tmp_path / "ca.pem")
    context.load_cert_chain(tmp_path / "client.pem")
    login = {
        "credentials": pika.credentials.ExternalCredentials(),
        "ssl_options": pika.SSLOptions(context, "localhost"),
    }
    parameters = pika.ConnectionParameters("127.0.0.1", node.port, **login)
    with pytest.raises(pika.exceptions.ProbableAuthenticationError):
        pika.BlockingConnection(parameters)
    assert f"there is no user '{user}'" in node.log
    perform(node, "put_user", name=user)
    perform(node, "set_permissions", vhost="/", user=user, configure="", write="", read="")
    with pika.BlockingConnection(parameters):
        assert [row["user"] for row in perform(node, "list_connections") if row["user"]] == [user]
