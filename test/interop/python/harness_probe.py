"""Functions with which harness.test.ts checks that results and failures reach the tests."""

import os

import torch
import torch.distributed as dist


def sum_of_ranks(offset):
    print("noise on stdout")
    total = torch.tensor(dist.get_rank() + offset)
    dist.all_reduce(total)
    return total.item()


def fail_on(rank):
    if dist.get_rank() == rank:
        raise ValueError("this rank gave up")
    dist.barrier()


def crash():
    os._exit(7)
