// The two transforms of Winograd's F(4 x 4, 3 x 3). Between them, a convolution of 36 groups does
// a quarter of the direct form's multiplications. The matrices are Lavin and Gray's (2016).
#pragma once

#include "network/block.h"

namespace gcdm::network {
namespace {

GCDM_INLINE void spread_six(const Floats (&d)[6], Floats (&result)[6]) {
  const Floats a = d[4] - 4.0f * d[2], b = d[3] - 4.0f * d[1], c = d[4] - d[2], e = d[3] - d[1];
  result[0] = 4.0f * d[0] + (d[4] - 5.0f * d[2]);
  result[1] = a + b;
  result[2] = a - b;
  result[3] = c + 2.0f * e;
  result[4] = c - 2.0f * e;
  result[5] = 4.0f * d[1] + (d[5] - 5.0f * d[3]);
}

GCDM_INLINE void gather_four(const Floats (&m)[6], Floats (&result)[4]) {
  const Floats a = m[1] + m[2], b = m[1] - m[2], c = m[3] + m[4], e = m[3] - m[4];
  result[0] = m[0] + a + c;
  result[1] = b + 2.0f * e;
  result[2] = a + 4.0f * c;
  result[3] = b + 8.0f * e + m[5];
}

// `line` along both axes of a 6 x 6 tile, which `at(row, column)` reads. `done` takes each row.
template <int kSide, class Line, class At, class Done>
GCDM_INLINE void transform(Line line, const At& at, const Done& done) {
  Floats half[kSide][6];
  GCDM_UNROLL
  for (int column = 0; column < 6; ++column) {
    Floats given[6], made[kSide];
    GCDM_UNROLL
    for (int row = 0; row < 6; ++row) given[row] = at(row, column);
    line(given, made);
    GCDM_UNROLL
    for (int row = 0; row < kSide; ++row) half[row][column] = made[row];
  }
  GCDM_UNROLL
  for (int row = 0; row < kSide; ++row) {
    Floats made[kSide];
    line(half[row], made);
    done(row, made);
  }
}

void into_tiles(const Step& __restrict step, Share share) {
  const int64_t channels = step.in_channels;
  for_blocks(step, share, {int64_t{share.count} * step.pixels, share}, [&](const Block& block) {
    for (int tile = 0; tile < block.count; ++tile) {
      const char* inputs[36];
      for (int tap = 0; tap < 36; ++tap) inputs[tap] = block.inputs[tap * block.capacity + tile];
      char* const output = block.outputs[tile];
      for (int64_t c = 0; c < channels; c += kWidth) {
        const int count = channels - c < kWidth ? channels - c : kWidth;
        transform<6>(
            spread_six,
            [&](int row, int column) { return read<Floats>(inputs[6 * row + column] + 4 * c); },
            [&](int row, const Floats(&made)[6]) GCDM_INLINE_LAMBDA {
              GCDM_UNROLL
              for (int column = 0; column < 6; ++column) {
                char* const target = output + 4 * ((6 * row + column) * channels + c);
                store<Element::kFloat32>(target, count, {made[column]});
              }
            });
      }
    }
  });
}

void out_of_tiles(const Step& __restrict step, Share share) {
  const int64_t channels = step.out_channels;
  const int across = (step.width + 3) / 4, tiles = (step.height + 3) / 4 * across;
  const auto [begin, end] = Span(int64_t{share.count} * tiles, share);
  for (int64_t index = begin; index < end; ++index) {
    const Sample& sample = share.samples[index / tiles];
    const int tile = index % tiles, top = tile / across * 4, left = tile % across * 4;
    char* const input = address(sample, step.input, tile);
    char* outputs[16];
    const char* others[16];
    for (int i = 0; i < 16; ++i) {
      const int y = top + i / 4, x = left + i % 4;
      // A pixel past the edge is written over inputs that have been read.
      const bool is_inside = y < step.height && x < step.width;
      const bool has_other = is_inside && step.other.memory != kNowhere;
      outputs[i] = is_inside ? address(sample, step.output, y * step.width + x) : input;
      others[i] = has_other ? address(sample, step.other, y * step.width + x) : input;
    }
    for (int c = 0; c < channels; c += kWidth) {
      Floats values[16][1];
      transform<4>(
          gather_four,
          [&](int row, int column) {
            return read<Floats>(input + 4 * ((6 * row + column) * channels + c));
          },
          [&](int row, const Floats(&made)[4]) GCDM_INLINE_LAMBDA {
            GCDM_UNROLL
            for (int column = 0; column < 4; ++column) values[4 * row + column][0] = made[column];
          });
      const int count = channels - c < kWidth ? channels - c : kWidth;
      finish<Ending::kScaled>(step, {c, count, outputs, others}, values);
    }
  }
}

}  // namespace
}  // namespace gcdm::network
