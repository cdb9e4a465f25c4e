"""The supervisor's part in a cluster, on trio. etcd decides; no message passes through here."""
