"""The padding and the CPU time of packing conversations whose lengths are log-normal."""

import argparse
import time

import numpy as np

from minitrain.data.corpus import Corpus
from minitrain.data.samples import ChatSamples

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--conversations", type=int, nargs="+", default=[1000, 30_000, 2_000_000])
parser.add_argument("--seq-len", type=int, default=2048)
parser.add_argument("--median", type=int, default=400)
parser.add_argument("--sigma", type=float, default=0.8)
options = parser.parse_args()

for count in options.conversations:
    lengths = np.random.default_rng(0).lognormal(np.log(options.median), options.sigma, count)
    offsets = np.append(0, np.ceil(lengths).astype(np.int64).cumsum())
    given = "chats", Corpus(np.zeros(0), offsets[:-1]), 0, int(offsets[-1]), options.seq_len
    start = time.process_time()
    packed = ChatSamples(*given, packing="best_fit")
    middle = time.process_time()
    packed.in_epoch("0")
    end = time.process_time()
    print(
        f"{count:,}: padding {ChatSamples(*given).padding:.2%} in order, {packed.padding:.2%} by "
        f"best fit; {middle - start:.2f} s at start-up, {end - middle:.2f} s an epoch"
    )
