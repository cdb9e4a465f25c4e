"""A client for etcd's JSON gateway, and the etcd member that a disc node runs."""
