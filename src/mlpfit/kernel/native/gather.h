// Copying the rows of a batch out of a data set.

#pragma once

#include <cstdint>
#include <cstring>
#include <span>

#include "matrix.h"

namespace mlpfit {

// An entry of `addresses` in `kernel/gathering.py`.
struct Source {
  const char* data;
  Index rows;
};

inline void gather(Source source, Index row_bytes, std::span<const std::int32_t> numbers,
                   char* out) {
  // The rows lie anywhere, so the processor is told which it will need about this far ahead.
  constexpr Index kLineBytes = kLine * sizeof(float), kLinesAhead = 32;
  if (row_bytes == 0) return;
  const Index count = std::ssize(numbers),
              lines = least(divide_up(row_bytes, kLineBytes), kLinesAhead);
  const Index rows_ahead = kLinesAhead / lines;
  const auto row = [&](Index i) {
    return source.data + least(static_cast<std::uint32_t>(numbers[i]), source.rows - 1) * row_bytes;
  };
  for (Index i = -rows_ahead; i < count; ++i) {
    for (Index line = 0; i + rows_ahead < count && line < lines; ++line) {
      __builtin_prefetch(row(i + rows_ahead) + line * kLineBytes);
    }
    if (i < 0) continue;
    if (row_bytes == sizeof(float)) {  // As most targets are. This takes no call.
      std::memcpy(out + i * row_bytes, row(i), sizeof(float));
    } else {
      std::memcpy(out + i * row_bytes, row(i), row_bytes);
    }
  }
}

}  // namespace mlpfit
