"""Operations on a cluster: its members, its replicas and their upkeep."""
