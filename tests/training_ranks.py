"""Two ranks of DistributedDataParallel train a compiled model. Each prints "passed"."""

import copy

import pytest
import torch
import torch.distributed as dist
from graph_support import pretend_kernels, without_code_generation
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from training_support import WIDTH, assert_close, batches, block, loss_of, train, train_exactly

from convtune.integrations.torch.graph.inductor import backend

RANKS = 2


def main(device, folder):
    # A fork saves each rank the imports, but those have already asked for the GPU.
    method = "fork" if device == "cpu" else "spawn"
    torch.multiprocessing.start_processes(run_rank, (device, folder), RANKS, start_method=method)


def run_rank(rank, device, folder):
    torch.set_num_threads(1)
    torch.manual_seed(0)  # Each rank works out what all of them should get.
    torch.backends.cudnn.allow_tf32 = False
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=RANKS)
    compiler = backend
    if device == "cpu":
        pretend_kernels(pytest.MonkeyPatch())
        compiler = without_code_generation([], trains=True)
    check_buckets(rank, device, compiler)
    check_sync_batch_norm(rank, device, compiler)
    dist.destroy_process_group()
    print("passed\n", end="", flush=True)


def check_buckets(rank, device, compiler):
    """The last layers' gradients are on their way before the first layer's exists."""
    wide = 1024  # Each filter then fills a bucket of 1 MiB, which is the least that Dynamo takes.
    first = nn.Conv1d(WIDTH, wide, 17), nn.GroupNorm(4, wide), nn.SiLU()
    model = nn.Sequential(*first, nn.Conv1d(wide, WIDTH, 17), nn.BatchNorm1d(WIDTH)).to(device)
    inputs, events = batches(1, RANKS, device=device), []
    exact = [train_exactly(model, [x]) for x in inputs]
    wanted = exact[rank] | {
        name: sum(each[name] for each in exact) / RANKS
        for name in (f"{name}'s gradient" for name, _ in model.named_parameters())
    }
    parallel = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)

    def send(group, bucket):
        events.append("sent")
        return allreduce_hook(group, bucket)

    parallel.register_comm_hook(None, send)
    compiled = torch.compile(parallel, backend=compiler)
    assert_close(train(model, [inputs[rank]], compiled), wanted)

    for _ in range(2):  # The buckets are final from the second step on.
        loss = loss_of(compiled(inputs[rank].requires_grad_()))
        events.clear()
        with inputs[rank].register_hook(lambda _: events.append("first layer")):
            loss.backward()
    assert events[0] == "sent" and "first layer" in events, events


def check_sync_batch_norm(rank, device, compiler):
    """The ranks together normalise as one process would. PyTorch refuses that on a CPU."""
    whole = block(1, ["dense"], ["batch"]).to(device)
    model, inputs = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(whole)), batches(1, RANKS)
    run = torch.compile(model, backend=compiler)
    if device == "cpu":
        with pytest.raises(ValueError, match="expected input tensor to be on GPU"):
            run(inputs[rank])
        return
    exact = whole.double()(torch.cat(inputs).to(device, torch.float64)).chunk(RANKS)[rank]
    assert_close(
        {"result": run(inputs[rank].to(device))} | dict(model.named_buffers()),
        {"result": exact} | dict(whole.named_buffers()),
    )
