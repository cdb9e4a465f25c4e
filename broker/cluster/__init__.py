"""Several nodes as one broker. etcd decides; messages go from leader to follower."""
