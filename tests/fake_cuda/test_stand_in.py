"""The other tests show something only if the stand-in refuses and counts what CUDA would."""

import multiprocessing

import fake_cuda
import pytest
import torch

pytestmark = pytest.mark.fake_cuda


@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
def test_mixed_devices_are_refused(other):
    with pytest.raises(RuntimeError, match=f"two devices, cuda:0 and {other}"):
        torch.ones(2).cuda()[:1] + torch.ones(1, device=other)


def test_numpy_and_a_missing_gpu_are_refused():
    with pytest.raises(TypeError, match="to numpy"):
        torch.ones(2, device="cuda").numpy()
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.ones(2, device="cuda:2")


def test_a_fork_cannot_use_its_parents_driver(capfd):
    torch.cuda.init()
    child = multiprocessing.get_context("fork").Process(target=torch.cuda.init)
    child.start()
    child.join()
    assert child.exitcode == 1 and "forked subprocess" in capfd.readouterr().err


def test_a_draw_on_a_gpu_leaves_the_hosts_rng_alone():
    before = torch.get_rng_state()
    assert not torch.rand(4, device="cuda").equal(torch.rand(4, device="cuda"))
    assert torch.get_rng_state().equal(before)


def test_reads_and_blocking_copies_count_as_syncs():
    fake_cuda.syncs.clear()
    values = torch.ones(2).to("cuda", non_blocking=True) * torch.tensor(2)
    torch.empty(2, pin_memory=True).copy_(values, non_blocking=True)
    assert not fake_cuda.syncs
    values.sum().item(), values.cpu(), values[values > 0], torch.ones(2).cuda()
    torch.empty(2).copy_(values, non_blocking=True)
    assert fake_cuda.syncs.total() == 5
