"""Tar shards, local or remote, read at random through an index of their members."""

lazy from ocldata.sources.shards.keys import check_unique_keys
lazy from ocldata.sources.shards.published import publish_index
lazy from ocldata.sources.shards.source import ShardSource

__all__ = ["ShardSource", "check_unique_keys", "publish_index"]
