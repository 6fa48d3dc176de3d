"""A table that gets new ids without end."""

import numpy as np
from cluster import Table, kubectl
from load import Load

MIB = 1 << 20
#: Of random rows of 1 KiB, which don't compress.
ROWS_PER_STEP = 2048
#: The journal's 64 MiB, and room for the rows of a few seconds and for those that await compaction.
LEVEL = 120 * MIB


def test_disk_use_levels_off(tmp_path):
    table = Table("sessions").apply_example(expireAfter="2s").wait_until_ready()
    client, random = table.connect(tmp_path), np.random.default_rng(0)

    client.update([-1], np.ones((1, 256), np.float32))
    assert len(client) == 0

    def step():
        ids = load.steps * ROWS_PER_STEP + np.arange(ROWS_PER_STEP)
        client.put(ids, random.random((ROWS_PER_STEP, 256), np.float32))

    def written():
        return load.steps * ROWS_PER_STEP * 1024

    def is_level_after(size):
        # A file may go while it is being counted.
        used = int(
            kubectl("exec", "sessions-0", "--", "sh", "-c", "du -sB1 /var/lib/embank || true").split()[0]
        )
        readings.append(used // MIB)
        return written() >= size and used <= LEVEL

    readings, load = [], Load(step, pause=0.2)
    with load:
        for size in (2 * LEVEL, 4 * LEVEL):
            load.until(
                f"disk use to be level after {size // MIB} MiB", lambda size=size: is_level_after(size), 240
            )
    print(f"\n{written() // MIB} MiB written; MiB on the volume: {readings[::3]}")
