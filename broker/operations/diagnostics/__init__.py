"""Operations that only look: at a node, its host and its certificates."""
