import os
import tempfile

import pytest

from ocldata.core.cache_root import get_cache_root
from ocldata.errors import ConfigError


def test_an_unwritable_home_falls_back_to_a_private_temporary_directory(tmp_path, monkeypatch):
    for name in ("OCLDATA_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", os.devnull)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    root = get_cache_root()
    assert (root.parent, root.stat().st_mode & 0o777) == (tmp_path, 0o700)
    monkeypatch.setattr(os, "getuid", lambda: root.stat().st_uid + 1)
    with pytest.raises(ConfigError, match="OCLDATA_CACHE"):
        get_cache_root()
