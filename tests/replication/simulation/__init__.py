"""The real replication code, queues and links, on a disk, a network and an etcd that misbehave."""
