"""The two collectives that data-parallel experts need, which vLLM's CPU backend lacks."""

import torch
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator


def all_gatherv(self, tensors, dim=0, sizes=None):
    ranks = [None] * self.world_size
    torch.distributed.all_gather_object(ranks, tensors, self.cpu_group)
    if torch.is_tensor(tensors):
        return torch.cat(ranks)
    return [torch.cat(parts) for parts in zip(*ranks, strict=True)]


def reduce_scatterv(self, tensor, dim=0, sizes=None):
    total = tensor.clone()
    torch.distributed.all_reduce(total, group=self.cpu_group)
    return total.split(sizes or len(total) // self.world_size)[self.rank_in_group]


CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = all_gatherv, reduce_scatterv
