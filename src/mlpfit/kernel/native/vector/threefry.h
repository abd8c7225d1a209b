// Threefry-2x32 with 20 rounds (Salmon and others, 2011), which is JAX's generator.

#pragma once

#include "../routines.h"
#include "simd.h"

namespace mlpfit {
namespace {

struct Block {
  Words first, second;
};

MLPFIT_INLINE Block threefry(Block key, Block counter) {
  constexpr int kRotations[2][4] = {{13, 15, 26, 6}, {17, 29, 16, 24}};
  const Words keys[3] = {key.first, key.second, key.first ^ key.second ^ 0x1BD11BDA};
  Block block{counter.first + keys[0], counter.second + keys[1]};
#pragma GCC unroll 5
  for (std::uint32_t group = 0; group < 5; ++group) {
#pragma GCC unroll 4
    for (const int rotation : kRotations[group % 2]) {
      block.first += block.second;
      block.second = (block.second << rotation | block.second >> (32 - rotation)) ^ block.first;
    }
    block.first += keys[(group + 1) % 3];
    block.second += keys[(group + 2) % 3] + group + 1;
  }
  return block;
}

inline void draw(const Draw& draw) {
  // `lanes` is a constant for all but the last vector, so those are copied whole.
  const auto draw_at = [&](Index start, Index lanes) __attribute__((always_inline)) {
    Words given[4] = {};
    for (int i = 0; i < 4; ++i) {
      if (draw.given[i].is_shared) {
        given[i] += *draw.given[i].words;
      } else {
        __builtin_memcpy(&given[i], draw.given[i].words + start, 4 * lanes);
      }
    }
    const Block block = threefry({given[0], given[1]}, {given[2], given[3]});
    __builtin_memcpy(draw.first + start, &block.first, 4 * lanes);
    __builtin_memcpy(draw.second + start, &block.second, 4 * lanes);
  };
  Index start = 0;
  for (; start + kLanes <= draw.count; start += kLanes) draw_at(start, kLanes);
  if (start < draw.count) draw_at(start, draw.count % kLanes);
}

}  // namespace
}  // namespace mlpfit
