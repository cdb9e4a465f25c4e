"""Leveret, an AMQP 0-9-1 broker that stands in for RabbitMQ."""

PRODUCT = "Leveret"
VERSION = "0.1.0"
# Tools choose their parsers by this, so it is the RabbitMQ release whose behaviour we follow.
RABBITMQ_VERSION = "4.2.5"
