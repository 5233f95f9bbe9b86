"""Trains three layers, two of one shape, and prints the bits and some facts of its last step."""

import hashlib

import numpy as np

np.seterr(all="raise")
random = np.random.default_rng(0)
x = random.standard_normal((48, 32), dtype=np.float32)
target = x @ random.standard_normal((32, 8), dtype=np.float32)  # a GEMM that never comes again
weights = [random.standard_normal((32, n), dtype=np.float32) / 6 for n in (32, 32, 8)]

for _ in range(5):
    inputs = [x]
    for weight in weights:
        inputs.append(np.tanh(inputs[-1] @ weight))
    gradient = (inputs[-1] - target) / len(x)
    for i in (2, 1, 0):
        gradient = gradient * (1 - inputs[i + 1] ** 2)
        grad_weight = inputs[i].T @ gradient
        if i == 1:
            facts = (np.linalg.norm(grad_weight), np.abs(weights[1]).max(axis=1).argmax())
        gradient = gradient @ weights[i].T
        weights[i] = weights[i] - np.float32(0.05) * grad_weight

print(*facts, hashlib.sha256(b"".join(w.tobytes() for w in weights)).hexdigest())
