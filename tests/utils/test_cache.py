import numpy as np

from changebridge.utils.cache import create_memory_map


def test_create_memory_map_allocates_disk_space_and_loads_as_npy(tmp_path):
    path = tmp_path / "array.npy"
    array = create_memory_map(path, np.float16, (3, 2**17))
    assert path.stat().st_blocks * 512 >= array.nbytes
    array[1] = 2
    array.flush()
    assert np.load(path).mean(axis=1).tolist() == [0, 2, 0]
