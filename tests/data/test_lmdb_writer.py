from contextlib import closing

import pytest

from mat_arch.data.stores import LmdbStore
from mat_arch.prepare.lmdb_writer import LmdbWriter
from tests.data.pictures import noise, save


@pytest.mark.parametrize(("images", "crops"), [(3, 100), (4, 80)])
def test_a_database_that_dropped_images_is_not_taken_for_a_damaged_one(tmp_path, images, crops):
    """At these sizes, LMDB leaves the last pages free and unwritten."""
    png = save(tmp_path / "a.png", noise(12, 12)).read_bytes().ljust(1500)
    with closing(LmdbWriter(tmp_path / "set.lmdb")) as writer:
        for name in range(images):
            writer.add(str(name), [png] * crops)
        writer.finish({"0"})
    store = LmdbStore(tmp_path / "set.lmdb")
    assert [store.read(name) for name in store.names] == [png] * crops
