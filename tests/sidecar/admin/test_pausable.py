import pytest

from sidecar.admin.pausable import pausable_view
from sidecar.protocols.unpausable import Unpausable
from tests.support.proxy import chat

SHARES = ("pausable_share", "unchecked_share", "unpausable_share")


def test_unchecked_time_is_neither_pausable_nor_unpausable():
    view = pausable_view({None: 1, Unpausable.SEED: 2, Unpausable.UNCHECKED: 4, Unpausable.IMAGES: 3})
    assert [view[each] for each in SHARES] == [0.1, 0.4, 0.5]
    listed = [(each["reason"], each["share"]) for each in view["obstacles"]]
    assert listed == [("unchecked", 0.4), ("images", 0.3), ("seed", 0.2)]


@pytest.mark.parametrize("reason", Unpausable)
def test_every_reason_is_explained(reason):
    (obstacle,) = pausable_view({reason: 1})["obstacles"]
    assert obstacle["why"].endswith(".")


async def test_the_api_counts_a_request_once_it_has_finished(start, backend):
    proxy = await start(preempt="auto")
    pending, call = proxy.post(chat() | {"n": 2}), await backend.next_call()
    before = (await proxy.admin("/api/v1/pausable")).json()
    assert before == {"backend_s": 0, "obstacles": []} | dict.fromkeys(SHARES)
    call.reply()
    await pending
    await proxy.record(0)
    after = (await proxy.admin("/api/v1/pausable")).json()
    assert [after[each] for each in SHARES] == [0, 0, 1]
    assert [each["reason"] for each in after["obstacles"]] == ["choices"]
