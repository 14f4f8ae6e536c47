"""Trains a PyTorch controller through a kerngrad simulator, on any number of processes.

    python examples/train_controller.py
    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/train_controller.py

A network looks at a target, and says how to throw a ball so that it gets there against drag and a bounce.
Each process takes its share of every batch, and PyTorch averages their gradients.
"""

import argparse
import os

import torch

# PyTorch would import this after `init_process_group`, and its default arguments would then keep the group
# alive. Gloo's threads would outlive `destroy_process_group`, and could abort the process as Python exits.
import torch.distributed.nn

import kerngrad as kg

STEPS, DT = 60, 0.025


@kg.kernel
def advance(position: kg.Array[kg.vec2], velocity: kg.Array[kg.vec2]):
    i = kg.tid()
    v = velocity[i]
    push = 300.0 * kg.max(-position[i].y, 0.0)  # The ground is a spring.
    velocity[i] = v + DT * (kg.vec2(0.0, push - 9.8) - 0.1 * kg.length(v) * v)
    position[i] += DT * velocity[i]


@kg.torch_op
def throw(velocity: kg.Array[kg.vec2]) -> kg.Array[kg.vec2]:
    position = kg.zeros_like(velocity)
    for _ in range(STEPS):
        advance[len(position)](position, velocity)
    return position


def train(iterations, batch, rank=0, processes=1):
    torch.manual_seed(0)  # Every process starts from the same network, and draws the same batches.
    network = torch.nn.Sequential(torch.nn.Linear(2, 32), torch.nn.Tanh(), torch.nn.Linear(32, 2)).double()
    model = torch.nn.parallel.DistributedDataParallel(network) if processes > 1 else network
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for iteration in range(iterations + 1):
        targets = torch.tensor([2.0, 1.0]) + torch.rand(batch, 2, dtype=torch.float64) * torch.tensor([4, 2])
        targets = targets[rank::processes]
        landed = throw(torch.tensor([3.0, 10.0]) + 4 * model(targets / 3 - 1))
        loss = (landed - targets).square().sum(1).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if iteration % 25 == 0:
            if processes > 1:
                torch.distributed.all_reduce(loss := loss.detach() / processes)
            if rank == 0:
                print(f"iteration {iteration:3}: misses by {loss.sqrt().item():.8f} m", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--iterations", type=int, default=200)
    parser.add_argument("--batch", type=int, default=256)
    options = parser.parse_args()
    processes = int(os.environ.get("WORLD_SIZE", 1))
    if options.batch % processes:
        parser.error("the batch must be a multiple of the number of processes")
    if processes == 1:
        return train(options.iterations, options.batch)
    kg.set_num_threads(max(kg.get_num_threads() // int(os.environ["LOCAL_WORLD_SIZE"]), 1))
    torch.distributed.init_process_group("gloo")
    try:
        train(options.iterations, options.batch, torch.distributed.get_rank(), processes)
    finally:
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
