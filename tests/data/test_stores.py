import subprocess
import sys

import lmdb
import pytest

from mat_arch.data import stores
from mat_arch.errors import InputError

GROW = """
import lmdb, sys
with lmdb.open(sys.argv[1], map_size=1 << 26) as database, database.begin(write=True) as transaction:
    transaction.put(b"b", bytes(1 << 24))
"""


def test_a_database_that_grows_while_it_is_read_is_not_called_damaged(tmp_path):
    root = tmp_path / "set.lmdb"
    with lmdb.open(str(root), map_size=1 << 20) as database, database.begin(write=True) as transaction:
        transaction.put(b"a", b"pixels")
    (root / "meta_info.txt").write_text("a.png (1,1,3) 1\n")
    store = stores.LmdbStore(root)
    assert store.read("a") == b"pixels"
    subprocess.run([sys.executable, "-c", GROW, root], check=True)
    with pytest.raises(InputError, match="has grown"):
        store.read("a")
