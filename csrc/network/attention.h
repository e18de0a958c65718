// softmax(scale * Q K^T + bias) V, for each head of each window of consecutive pixels.
#pragma once

#include "network/block.h"

namespace gcdm::network {
namespace {

constexpr int kQueries = 6;

template <int kPart = 1>
GCDM_INLINE void transpose(Floats (&rows)[kWidth]) {
  if constexpr (kPart < kWidth) {
    constexpr auto kLanes = std::make_integer_sequence<int, kWidth>();
    GCDM_UNROLL
    for (int i = 0; i < kWidth; ++i) {
      if (i & kPart) continue;
      const Floats a = rows[i], b = rows[i + kPart];
      rows[i] = halves_of<kPart, 0>(a, b, kLanes);
      rows[i + kPart] = halves_of<kPart, 1>(a, b, kLanes);
    }
    transpose<2 * kPart>(rows);
  }
}

// From `tokens` rows of `depth`, to rows of `vectors` with a token in each lane.
void turn_keys(const char* keys, int64_t stride, int tokens, int depth, int vectors,
               Floats* turned) {
  for (int v = 0; v < vectors; ++v) {
    for (int d = 0; d < depth; d += kWidth) {
      Floats rows[kWidth];
      GCDM_UNROLL
      for (int i = 0; i < kWidth; ++i) {
        const int token = v * kWidth + i < tokens ? v * kWidth + i : tokens - 1;
        rows[i] = read<Floats>(keys + token * stride + 4 * d);
      }
      transpose(rows);
      GCDM_UNROLL
      for (int i = 0; i < kWidth; ++i) turned[(d + i) * vectors + v] = rows[i];
    }
  }
}

template <int kVectors>
GCDM_INLINE void multiply(const char* const (&left)[kQueries], const char* right, int64_t stride,
                          int64_t depth, Floats (&sums)[kQueries][kVectors]) {
  int64_t k = 0;
  do {
    Floats loaded[kVectors];
    GCDM_UNROLL
    for (int v = 0; v < kVectors; ++v)
      loaded[v] = load<Element::kFloat32>(right + v * sizeof(Floats));
    GCDM_UNROLL
    for (int row = 0; row < kQueries; ++row) {
      GCDM_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[row][v] += loaded[v] * read<float>(left[row] + 4 * k);
    }
    right += stride;
  } while (++k < depth);
}

// Makes a row's exponentials, and gives what to multiply them by.
GCDM_INLINE float exponentiate(Floats* scores, const Floats* bias, int tokens, int vectors) {
  if (bias) {
    for (int v = 0; v < vectors; ++v) scores[v] += bias[v] * kLog2E;
  }
  const Floats never = Floats{} - __builtin_inff();
  Floats& last = scores[vectors - 1];
  last = select(lane_indices() < float(tokens - (vectors - 1) * kWidth), last, never);
  Floats greatest = never, total{};
  for (int v = 0; v < vectors; ++v) greatest = maximum(scores[v], greatest);
  const float shift = across_lanes<Largest>(greatest);
  for (int v = 0; v < vectors; ++v) total += scores[v] = exp2_nonpositive(scores[v] - shift);
  return 1 / across_lanes<Sum>(total);
}

void attend(const Step& __restrict step, Share share) {
  const int tokens = step.taps, depth = step.in_channels, heads = step.groups;
  const int vectors = (tokens + kWidth - 1) / kWidth, tiles = (tokens + kQueries - 1) / kQueries;
  const int windows = step.pixels / tokens;
  auto* const scores = static_cast<Floats*>(
      __builtin_alloca_with_align(sizeof(Floats) * vectors * (kQueries + depth + kWidth), 512));
  Floats* const keys = scores + kQueries * vectors;
  const auto [begin, end] = Span(int64_t{share.count} * windows * heads * tiles, share);
  for (int64_t index = begin; index < end; ++index) {
    const int tile = index % tiles, head = index / tiles % heads;
    const int window = index / tiles / heads % windows, channel = head * depth;
    const Sample& sample = share.samples[index / tiles / heads / windows];
    const auto at = [&](const Place& place, int token) {
      return address(sample, place, int64_t{window} * tokens + token);
    };
    if (index == begin || tile == 0) {
      turn_keys(at(step.keys, 0) + 4 * channel, step.keys.pixel_stride, tokens, depth, vectors,
                keys);
    }
    const char *queries[kQueries], *shares[kQueries];
    char* outputs[kQueries];
    int rows[kQueries];
    for (int row = 0; row < kQueries; ++row) {
      rows[row] = tile * kQueries + row < tokens ? tile * kQueries + row : tokens - 1;
      queries[row] = at(step.input, rows[row]) + 4 * channel;
      outputs[row] = at(step.output, rows[row]);
      shares[row] = reinterpret_cast<const char*>(scores + row * vectors);
    }
    for (int first = 0; first < vectors; first += kMaxVectors) {
      with_vectors((vectors - first) * kWidth, [&]<int kVectors>() {
        Floats sums[kQueries][kVectors]{};
        multiply(queries, reinterpret_cast<char*>(keys + first), sizeof(Floats) * vectors, depth,
                 sums);
        GCDM_UNROLL
        for (int row = 0; row < kQueries; ++row) {
          GCDM_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            scores[row * vectors + first + v] = sums[row][v] * (step.scalar * kLog2E);
          }
        }
      });
    }
    float factors[kQueries];
    for (int row = 0; row < kQueries; ++row) {
      const auto* bias = reinterpret_cast<const Floats*>(step.weights);
      if (bias) bias += ((int64_t{window} * heads + head) * tokens + rows[row]) * vectors;
      factors[row] = exponentiate(scores + row * vectors, bias, tokens, vectors);
    }
    for (int first = 0; first < depth; first += kMaxVectors * kWidth) {
      const int count = depth - first < kMaxVectors * kWidth ? depth - first : kMaxVectors * kWidth;
      with_vectors(count, [&]<int kVectors>() {
        Floats sums[kQueries][kVectors]{};
        const char* const values = at(step.values, 0) + 4 * (channel + first);
        multiply(shares, values, step.values.pixel_stride, tokens, sums);
        GCDM_UNROLL
        for (int row = 0; row < kQueries; ++row) {
          GCDM_UNROLL
          for (int v = 0; v < kVectors; ++v) sums[row][v] *= factors[row];
        }
        finish<Ending::kScaled>(step, {channel + first, count, outputs, outputs}, sums);
      });
    }
  }
}

}  // namespace
}  // namespace gcdm::network
