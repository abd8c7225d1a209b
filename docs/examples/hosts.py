"""One net trained across hosts. Run this on each of them, with that host's number."""

import argparse
from pathlib import Path

import jax
import numpy as np

import mlpfit

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("coordinator", help="the first host's address and a free port")
parser.add_argument("hosts", type=int)
parser.add_argument("number", type=int, help="this host's, from 0")
parser.add_argument("--checkpoint", type=Path, default=Path("hosts.ckpt"), help="on a shared disk")
args = parser.parse_args()

jax.distributed.initialize(
    args.coordinator, args.hosts, args.number, coordinator_bind_address=args.coordinator
)

# Every host has all the rows, and reads only its share of each batch.
x = np.random.default_rng(0).normal(size=(10_000, 8))
y = np.sin(x[:, 0])

if args.checkpoint.exists():
    trainer = mlpfit.Trainer.load(args.checkpoint, devices=jax.devices())
else:
    trainer = mlpfit.Trainer(mlpfit.init([8, 64, 1]), lr=0.01, devices=jax.devices())

# Every host calls save, and the first one writes.
trainer.fit(x, y, epochs=4, batch_size=500, callback=lambda _: trainer.save(args.checkpoint))
print(f"Loss {trainer.evaluate(x, y)['loss']:.6f}")
