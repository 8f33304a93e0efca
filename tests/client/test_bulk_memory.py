"""Large blocks are used again, but never while anything can still read them."""

import numpy as np

import tapewire.client as tw
from tapewire.client.spare import Spare
from tapewire.executor.buffers import Pool
from tapewire.wire.leases import LEASED_BYTES

SHAPE, FLOAT32 = (LEASED_BYTES // 4,), np.dtype("float32")


def test_a_spare_block_comes_back_only_after_its_last_view():
    spare = Spare(kept_s=60)
    first = spare.empty(SHAPE, FLOAT32)
    first[:] = 7
    view = memoryview(first[5:][::2])
    del first
    second = spare.empty(SHAPE, FLOAT32)
    second[:] = 1
    assert view[0] == 7
    del view
    assert spare.empty(SHAPE, FLOAT32)[0] == 7


def test_a_spare_block_is_not_kept_for_ever():
    spare = Spare(kept_s=0.01)
    late = spare.empty(SHAPE, FLOAT32)
    spare._timer.join()
    del late
    assert not spare._blocks


def test_the_pool_takes_back_a_lent_block_whole():
    pool = Pool(1 << 30)
    body, is_resident = pool.lend(LEASED_BYTES + 128)
    tensor = np.frombuffer(body.data[128:], np.uint8)
    del body
    pool.give(tensor)
    assert not is_resident and pool.idle_bytes == 0
    del tensor
    assert pool.lend(LEASED_BYTES + 128)[1]
    pool.trim(idle_s=-1)
    assert pool.idle_bytes == 0


async def test_repeated_transfers_keep_their_own_values(url):
    source, tails, kept = np.zeros(SHAPE, FLOAT32), [], {}
    async with tw.connect(url) as ctx:
        for turn in range(6):
            source[:] = turn
            x = ctx.tensor(source)
            source[:] = -1
            if turn % 3 == 0:
                kept[turn] = x[1:]
            tails.append((await (x + 1))[-2:] if turn % 2 else (await x)[-2:] + 1)
        assert [tail.tolist() for tail in tails] == [[turn + 1] * 2 for turn in range(6)]
        for turn, view in kept.items():
            assert ((await view) == turn).all()
