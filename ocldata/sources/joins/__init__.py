"""Fields of side tables and shards, added to a source by key."""

from ocldata.sources.joins.config import apply_joins
from ocldata.sources.joins.matching import match_keys
from ocldata.sources.joins.source import JoinedSource

__all__ = ["JoinedSource", "apply_joins", "match_keys"]
