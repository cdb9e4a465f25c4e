"""Leveret, an AMQP 0-9-1 broker that stands in for RabbitMQ."""

PACKAGE_DIRECTORY = __path__[0]  # Tools ask where the plugins are, and they are built in.
PRODUCT = "Leveret"
VERSION = "0.1.0"
# Tools choose their parsers by this, so it is the RabbitMQ release whose behaviour we follow.
RABBITMQ_VERSION = "4.2.5"
