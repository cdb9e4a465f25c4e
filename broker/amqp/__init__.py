"""The wire format of AMQP 0-9-1, off the message path: methods, tables, properties and errors."""
