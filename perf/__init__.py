"""leveret-perf: a load generator and benchmarks for any AMQP 0-9-1 broker."""
