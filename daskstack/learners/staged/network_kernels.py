"""Compiled row loops of the embedding network. Importing this module loads Numba."""

import numpy as np

from daskstack.trees.kernels.jit import jit_entry_point

EMBEDDING_SIZE = 4


@jit_entry_point
def decode_batch(
    rows: np.ndarray, bins: np.ndarray, columns: np.ndarray, tables: np.ndarray, inputs: np.ndarray
) -> None:
    """Write the numeric inputs of `rows`: input ``i`` is ``tables[i]`` at its column's bin."""
    for position in range(len(rows)):
        row_bins = bins[rows[position]]
        for index in range(len(columns)):
            inputs[position, index] = tables[index, row_bins[np.uint64(columns[index])]]


@jit_entry_point
def find_embedding_rows(
    rows: np.ndarray, codes: np.ndarray, lookups: np.ndarray, maps: np.ndarray, found: np.ndarray
) -> None:
    """Each row of `lookups` holds a field's index, its shift, and its map's offset in `maps`."""
    for position in range(len(rows)):
        for index in range(len(lookups)):
            shift = lookups[index, 1]
            slot = (codes[rows[position], lookups[index, 0]] + (1 << shift) - 1) >> shift
            found[position, index] = maps[np.uint64(lookups[index, 2] + slot)]


@jit_entry_point
def gather_embeddings(
    found: np.ndarray, embeddings: np.ndarray, single_count: int, start: int, inputs: np.ndarray
) -> None:
    """From column `start`, write `single_count` embeddings, then the dot product of each pair."""
    pair_start = start + EMBEDDING_SIZE * single_count
    for row in range(len(found)):
        for index in range(single_count):
            for k in range(EMBEDDING_SIZE):
                inputs[row, start + EMBEDDING_SIZE * index + k] = embeddings[found[row, index], k]
        for pair in range((found.shape[1] - single_count) // 2):
            left, right = (
                found[row, single_count + 2 * pair],
                found[row, single_count + 2 * pair + 1],
            )
            product = np.float32(0)
            for k in range(EMBEDDING_SIZE):
                product += embeddings[left, k] * embeddings[right, k]
            inputs[row, pair_start + pair] = product


@jit_entry_point
def update_embeddings(
    found: np.ndarray,
    input_gradient: np.ndarray,
    single_count: int,
    learning_rate: float,
    penalties: np.ndarray,
    embeddings: np.ndarray,
    squared_sums: np.ndarray,
) -> None:
    """Take an AdaGrad step for each row. `input_gradient` starts at the first embedding."""
    gradient, rate = np.empty(EMBEDDING_SIZE, np.float32), np.float32(learning_rate)
    for row in range(len(found)):
        for index in range(found.shape[1]):
            target, offset = np.uint64(found[row, index]), index - single_count
            squared_sum = squared_sums[target]
            for k in range(EMBEDDING_SIZE):
                if offset < 0:
                    value = input_gradient[row, EMBEDDING_SIZE * index + k]
                else:
                    partner = np.uint64(found[row, single_count + (offset ^ 1)])
                    column = EMBEDDING_SIZE * single_count + (offset >> 1)
                    value = input_gradient[row, column] * embeddings[partner, k]
                gradient[k] = value + penalties[target] * embeddings[target, k]
                squared_sum += gradient[k] * gradient[k]
            squared_sums[target] = squared_sum
            step = rate / np.sqrt(squared_sum)
            for k in range(EMBEDDING_SIZE):
                embeddings[target, k] -= step * gradient[k]


@jit_entry_point
def add_bias_and_rectify(outputs: np.ndarray, bias: np.ndarray) -> None:
    zero = outputs.dtype.type(0)
    for row in range(len(outputs)):
        for index in range(len(bias)):
            value = outputs[row, index] + bias[index]
            outputs[row, index] = zero if value < zero else value


@jit_entry_point
def mask_gradient(delta: np.ndarray, outputs: np.ndarray, bias_gradient: np.ndarray) -> None:
    """Zero `delta` where a rectified unit is inactive, and write its column sums."""
    bias_gradient[:] = 0
    for row in range(len(delta)):
        for index in range(len(bias_gradient)):
            value = delta[row, index] * np.float32(outputs[row, index] > 0)
            delta[row, index] = value
            bias_gradient[index] += value


@jit_entry_point
def take_adam_step(
    parameters: np.ndarray, gradient: np.ndarray, moments: np.ndarray, rates: np.ndarray
) -> None:
    """`rates` holds the learning rate, the weight decay and the second moment's update rate."""
    first, second = moments[0], moments[1]
    learning_rate, weight_decay, second_rate = rates[0], rates[1], rates[2]
    for index in range(len(parameters)):
        # The offset keeps the moments of dead units from becoming subnormal, which is slow.
        value = gradient[index] + np.float32(1e-12)
        first[index] += np.float32(0.1) * (value - first[index])
        second[index] += second_rate * (value * value - second[index])
        step = first[index] / (np.sqrt(second[index]) + np.float32(1e-8))
        parameters[index] -= learning_rate * (step + weight_decay * parameters[index])
