// Rows are independent in the forward pass and in the deltas, so there a task is a block of rows.
// A weight's gradient is a sum over all rows, and is shared out in one of two ways:
//
// - In a small net, each block of rows is a "shard" with sums of its own, which are then added in
//   order. A block's values never leave the cache of the core that made them.
// - A large net has too many weights to keep copies of, so a task is a piece of the weights.
//
// Shapes alone decide where a sum is split, so the number of threads changes no result.

#include "passes.h"

#include <algorithm>
#include <bit>
#include <vector>

namespace mlpfit {
namespace {

// A block's values should stay in the second cache from one layer to the next.
constexpr Index kMostBlockRows = 256;
// With no tape to write, all blocks use the same memory, and shorter ones keep it nearer.
constexpr Index kMostInferredRows = 96;
constexpr Index kMostShardRows = 128, kMostShardedWeights = 1 << 16;
// Fewer multiplications than this are left to one thread, which has no use for shards.
constexpr Index kLeastShardedWork = 1'000'000;
// So few sums are added by the calling thread, whose cache the optimizer will want them in.
constexpr Index kMostAddedAlone = 1 << 15;
// Blocks start at multiples of this, so that few tiles are short and no cache line is shared.
constexpr Index kBlockMultiple = 16;
// With fewer units than this, vectors along them would be mostly empty.
constexpr Index kFewUnits = 4;
// A tape starts with this. JAX may have computed the outputs by other means, and left it blank.
constexpr float kRecorded = 1;

Index count_weights(Layers layers) {
  Index weights = 0;
  for (const Layer& layer : layers) weights += layer.kernel_size();
  return weights;
}

// `length` indices, cut into about `wanted` even blocks.
class Blocks {
 public:
  Blocks(Index length, Index wanted)
      : length_(length), size_(round_up(divide_up(length, wanted), kBlockMultiple)) {}

  Index count() const { return divide_up(length_, size_); }
  Range operator[](Index i) const { return {i * size_, least((i + 1) * size_, length_)}; }

 private:
  Index length_, size_;
};

// One means that the rows are not sharded.
Index count_shards(Layers layers, Index rows) {
  const Index weights = count_weights(layers);
  if (weights > kMostShardedWeights || rows * weights < kLeastShardedWork) return 1;
  return Blocks(rows, round_up(divide_up(rows, kMostShardRows), 2)).count();
}

Blocks blocks_of_rows(Layers layers, Index rows, const Team& team) {
  const Index shards = count_shards(layers, rows);
  return {rows, shards > 1 ? shards : round_up(divide_up(rows, kMostBlockRows), team.threads)};
}

template <typename Combine>
void combine(ConstMatrix from, Matrix to, Combine function) {
  for (Index row = 0; row < from.rows; ++row) {
    const float* source = from.at(row, 0);
    float* target = to.at(row, 0);
    for (Index i = 0; i < from.columns; ++i) target[i] = function(source[i], target[i]);
  }
}

void add(ConstMatrix from, Matrix to) {
  combine(from, to, [](float source, float target) { return source + target; });
}

void clear(Matrix matrix) {
  for (Index row = 0; row < matrix.rows; ++row) std::fill_n(matrix.at(row, 0), matrix.columns, 0);
}

// A line for `kRecorded`, and then the traces.
std::vector<Trace> lay_out_tape(Layers layers, Index rows, Arena& arena) {
  arena.take(1, 1);
  return lay_out_traces(layers, rows, true, arena);
}

// Computes some `rows` of `out`. Their traces go to the rows `place` of `traces`.
void forward_rows(const Pass& pass, Range rows, std::span<const Trace> traces, Range place,
                  Matrix out) {
  const auto input_of = [&](Index i) -> ConstMatrix {
    return i > 0 ? traces[i - 1].output.rows_in(place) : pass.x.rows_in(rows);
  };
  for (Index i = 0; i < std::ssize(pass.layers); ++i) {
    const Layer& layer = pass.layers[i];
    const Matrix output = traces[i].output.rows_in(place);
    if (layer.is_norm) {
      pass.routines.normalize({.input = input_of(i),
                               .gain = pass.weights[i].kernel.data,
                               .offset = pass.weights[i].bias,
                               .epsilon = layer.epsilon,
                               .rectifies = layer.is_bare_relu(),
                               .out = output,
                               .normalized = traces[i].normalized.rows_in(place),
                               .factors = traces[i].factors.rows_in(place)});
    } else {
      pass.routines.multiply({.left = input_of(i),
                              .right = pass.weights[i].kernel,
                              .out = output,
                              .bias = pass.weights[i].bias,
                              .rectifies = layer.is_bare_relu()});
    }
    if (!layer.needs_activating()) continue;
    const Matrix slopes = traces[i].slopes.rows_in(place);
    pass.routines.activate(layer.activation, layer.alpha, output, slopes);
    if (layer.drops && pass.masks.keeps[i] < 1) {
      const Dropout dropout{pass.masks.key, layer.number, pass.masks.keeps[i], rows.start};
      pass.routines.drop(dropout, output, slopes);
    }
    if (layer.link) add(input_of(i + 1 - layer.link), output);
  }
  pass.routines.copy(traces.back().output.rows_in(place), out.rows_in(rows));
}

// Some rows of a kernel's gradient. The piece that starts a kernel takes the bias as well.
struct Piece {
  Index layer;
  Range inputs;
};

// No piece is much more than a thread's share of the work.
std::vector<Piece> cut_weights(Layers layers, const Team& team) {
  const Index share = divide_up(count_weights(layers), team.threads * (team.threads > 1 ? 2 : 1));
  std::vector<Piece> pieces;
  pieces.reserve(layers.size() + 2 * team.threads);
  for (Index i = 0; i < std::ssize(layers); ++i) {
    const Blocks blocks(layers[i].kernel_rows(), divide_up(layers[i].kernel_size(), share));
    for (Index block = 0; block < blocks.count(); ++block) pieces.push_back({i, blocks[block]});
  }
  // With the large ones first, the threads finish together.
  const auto size = [&](Piece piece) { return piece.inputs.size() * layers[piece.layer].units; };
  std::sort(pieces.begin(), pieces.end(), [&](Piece a, Piece b) { return size(a) > size(b); });
  return pieces;
}

// What the backward pass works in.
struct Scratch {
  Scratch(Layers layers, Index rows, Arena& arena)
      : deltas(lay_out_deltas(layers, rows, arena)), shard_sums(count_shards(layers, rows) - 1) {
    const auto take = [&](Index size) { return arena.take(1, size).data; };
    for (auto& sums : shard_sums) sums = find_weights<float>(layers, take);
  }

  std::vector<Matrix> deltas;
  // For each shard but the first, whose sums go straight to the result.
  std::vector<std::vector<Weights<float>>> shard_sums;
};

// The tasks of one backward pass.
struct Backward {
  const Pass& pass;
  std::span<const Trace> tape;
  const Scratch& scratch;
  ConstMatrix by_out;
  Gradients gradients;

  // Fills in these rows of every delta, and of the gradient by x if it is wanted.
  void find_deltas(Range rows) const {
    const Matrix last = scratch.deltas.back().rows_in(rows);
    pass.routines.copy(by_out.rows_in(rows), last);
    if (pass.layers.back().is_bare_relu()) {
      const auto gate = [](float output, float delta) { return output > 0 ? delta : 0; };
      combine(tape.back().output.rows_in(rows), last, gate);
    }
    for (Index i = 0; i < std::ssize(pass.layers); ++i) {
      if (pass.layers[i].starts_link && by_input(i).data) clear(by_input(i).rows_in(rows));
    }
    for (Index i = pass.layers.size() - 1; i >= 0; --i) {
      const Layer& layer = pass.layers[i];
      const Matrix delta = scratch.deltas[i].rows_in(rows);
      const Matrix by_linked = layer.link ? by_input(i + 1 - layer.link) : Matrix{};
      if (by_linked.data) add(delta, by_linked.rows_in(rows));
      if (layer.needs_slopes()) pass.routines.apply_slopes(delta, tape[i].slopes.rows_in(rows));
      if (layer.is_bare_tanh()) pass.routines.pull_back_tanh(delta, tape[i].output.rows_in(rows));
      if (by_input(i).data) pull_back(i, rows);
    }
  }

  // Where the gradient by a layer's input goes. It has no data if it is not wanted.
  Matrix by_input(Index layer) const { return layer > 0 ? scratch.deltas[layer - 1] : gradients.x; }

  // From a layer's delta to the gradient by its input, which holds that of any links already.
  void pull_back(Index i, Range rows) const {
    const Layer& layer = pass.layers[i];
    const bool follows_relu = i > 0 && pass.layers[i - 1].is_bare_relu();
    const Matrix gate = follows_relu ? tape[i - 1].output.rows_in(rows) : Matrix{};
    if (layer.is_norm) {
      pass.routines.pull_back_norm({.by_out = scratch.deltas[i].rows_in(rows),
                                    .normalized = tape[i].normalized.rows_in(rows),
                                    .factors = tape[i].factors.rows_in(rows),
                                    .gain = pass.weights[i].kernel.data,
                                    .centres = layer.has_bias != 0,
                                    .by_input = by_input(i).rows_in(rows),
                                    .accumulates = layer.starts_link != 0,
                                    .gate = gate});
    } else {
      pass.routines.multiply({.left = scratch.deltas[i].rows_in(rows),
                              .right = pass.weights[i].kernel.transposed(),
                              .out = by_input(i).rows_in(rows),
                              .accumulates = layer.starts_link != 0,
                              .gate = gate});
    }
  }

  // Sums a piece's gradient over some rows, whose deltas have been found.
  void sum_piece(Piece piece, Range rows, std::span<const Weights<float>> sums) const {
    const auto [i, inputs] = piece;
    const ConstMatrix whole_input = i > 0 ? tape[i - 1].output : pass.x;
    const ConstMatrix input = whole_input.rows_in(rows).columns_in(inputs);
    const ConstMatrix delta = scratch.deltas[i].rows_in(rows);
    const Matrix out = sums[i].kernel.rows_in(inputs);
    if (sums[i].bias && inputs.start == 0) pass.routines.sum_rows(delta, sums[i].bias);
    if (pass.layers[i].is_norm) {
      pass.routines.sum_row_products(delta, tape[i].normalized.rows_in(rows), out.data);
    } else if (delta.columns < kFewUnits) {
      pass.routines.multiply({.left = delta.transposed(), .right = input, .out = out.transposed()});
    } else {
      pass.routines.multiply({.left = input.transposed(), .right = delta, .out = out});
    }
  }

  void sum_shard(Index shard, Range rows) const {
    find_deltas(rows);
    for (Index i = 0; i < std::ssize(pass.layers); ++i) {
      const Piece whole_layer{i, {0, pass.layers[i].kernel_rows()}};
      sum_piece(whole_layer, rows, shard == 0 ? gradients.weights : scratch.shard_sums[shard - 1]);
    }
  }

  void add_shards(Piece piece) const {
    const Weights<float> total = gradients.weights[piece.layer];
    const Index units = total.kernel.columns, first = piece.inputs.start;
    for (const auto& sums : scratch.shard_sums) {
      const Weights<float> part = sums[piece.layer];
      if (total.bias && first == 0) pass.routines.add(part.bias, total.bias, units);
      pass.routines.add(part.kernel.at(first, 0), total.kernel.at(first, 0),
                        piece.inputs.size() * units);
    }
  }
};

}  // namespace

bool is_finite(std::span<const float> values) {
  constexpr std::uint32_t kExponent = 0x7F800000;
  std::uint32_t is_faulty = 0;
  for (const float value : values) {
    is_faulty |= (std::bit_cast<std::uint32_t>(value) & kExponent) == kExponent;
  }
  return !is_faulty;
}

Index inference_size(Layers layers, Index rows) {
  Arena arena;
  lay_out_traces(layers, least(rows, kMostInferredRows), false, arena);
  return arena.size();
}

Index tape_size(Layers layers, Index rows) {
  Arena arena;
  lay_out_tape(layers, rows, arena);
  return arena.size();
}

Index scratch_size(Layers layers, Index rows) {
  Arena arena;
  const Scratch scratch(layers, rows, arena);
  return arena.size();
}

void infer(const Pass& pass, Matrix out, float* memory, const Team& team) {
  const Index length = pass.x.rows,
              size = team.threads > 1 ? inference_size(pass.layers, length) : 0;
  const Blocks rows(length, round_up(divide_up(length, kMostInferredRows), team.threads));

  const auto find_outputs = [&](Index block, Index worker) {
    Arena arena(memory + worker * size);
    const auto traces = lay_out_traces(pass.layers, rows[block].size(), false, arena);
    forward_rows(pass, rows[block], traces, {0, rows[block].size()}, out);
  };
  team.run({{rows.count(), std::ref(find_outputs)}});
}

void forward(const Pass& pass, Matrix out, float* tape, const Team& team) {
  Arena arena(tape);
  const std::vector<Trace> traces = lay_out_tape(pass.layers, pass.x.rows, arena);
  const Blocks rows = blocks_of_rows(pass.layers, pass.x.rows, team);

  const auto find_outputs = [&](Index i, Index) {
    forward_rows(pass, rows[i], traces, rows[i], out);
  };
  team.run({{rows.count(), std::ref(find_outputs)}});
  *tape = kRecorded;
}

void backward(const Pass& pass, float* tape, ConstMatrix by_out, const Gradients& gradients,
              float* memory, const Team& team) {
  if (*tape != kRecorded) {
    std::vector<float> own_tape(tape_size(pass.layers, pass.x.rows));
    std::vector<float> out(by_out.rows * by_out.columns);
    forward(pass, {out.data(), by_out.rows, by_out.columns, by_out.columns}, own_tape.data(), team);
    return backward(pass, own_tape.data(), by_out, gradients, memory, team);
  }
  Arena tape_arena(tape), scratch_arena(memory);
  const std::vector<Trace> traces = lay_out_tape(pass.layers, pass.x.rows, tape_arena);
  const Scratch scratch(pass.layers, pass.x.rows, scratch_arena);
  const Blocks rows = blocks_of_rows(pass.layers, pass.x.rows, team);

  const Backward tasks{pass, traces, scratch, by_out, gradients};
  const Stage find_deltas{rows.count(), [&](Index i, Index) { tasks.find_deltas(rows[i]); }};
  if (gradients.weights.empty()) return team.run({find_deltas});

  const std::vector<Piece> pieces = cut_weights(pass.layers, team);
  if (scratch.shard_sums.empty()) {
    const auto sum_piece = [&](Index i, Index) {
      tasks.sum_piece(pieces[i], {0, pass.x.rows}, gradients.weights);
    };
    team.run({find_deltas, {std::ssize(pieces), std::ref(sum_piece)}});
    return;
  }
  const Stage sum_shards{rows.count(), [&](Index i, Index) { tasks.sum_shard(i, rows[i]); }};
  const Stage add_shards{std::ssize(pieces), [&](Index i, Index) { tasks.add_shards(pieces[i]); }};
  if (std::ssize(scratch.shard_sums) * count_weights(pass.layers) > kMostAddedAlone) {
    return team.run({sum_shards, add_shards});
  }
  team.run({sum_shards});
  Team().run({add_shards});
}

}  // namespace mlpfit
