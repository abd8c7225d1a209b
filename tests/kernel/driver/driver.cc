// Runs the passes with no Python, for the sanitizers and for an emulator.
//
//   driver INSTRUCTION_SET THREADS < case > results
//
// A case is the numbers of layers and of rows, the key, the layers, their chances of keeping a
// value, x, the gradient by the outputs and the weights. The results are the outputs of `infer`
// and of `forward`, and the gradients by x and by the weights.

#include <cstdio>
#include <cstdlib>
#include <limits>
#include <list>
#include <thread>
#include <vector>

#include "passes.h"

using namespace mlpfit;

namespace {

template <typename Value>
void read(Value* values, std::size_t count) {
  if (std::fread(values, sizeof(Value), count, stdin) != count) std::abort();
}

// As XLA does, while it runs a program.
void flush_tiny_numbers_to_zero() {
#if defined(__x86_64__)
  __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | 0x8040);
#else
  asm volatile("msr fpcr, %0" : : "r"(std::uint64_t{1} << 24));
#endif
}

// Each matrix is an allocation of its exact size, so that AddressSanitizer sees any step past it.
// It starts as NaN, so that using what was never written shows in the results.
class Matrices {
 public:
  Matrix add(Index rows, Index columns) {
    auto& memory = memories_.emplace_back(rows * columns, std::numeric_limits<float>::quiet_NaN());
    return {memory.data(), rows, columns, columns};
  }

  template <typename Float>
  std::vector<Weights<Float>> add_weights(Layers layers) {
    std::vector<Weights<Float>> weights;
    for (const Layer& layer : layers) {
      float* bias = layer.has_bias ? add(1, layer.units).data : nullptr;
      weights.push_back({add(layer.kernel_rows(), layer.units), bias});
    }
    return weights;
  }

  void read_all() {
    for (auto& memory : memories_) read(memory.data(), memory.size());
  }

  void write_all() const {
    for (auto& memory : memories_) std::fwrite(memory.data(), sizeof(float), memory.size(), stdout);
  }

 private:
  std::list<std::vector<float>> memories_;
};

}  // namespace

int main(int count, char** arguments) {
  const Routines* routines = count == 3 ? find_routines(arguments[1]) : nullptr;
  if (!routines) return EXIT_FAILURE;

  std::int32_t depth, rows;
  Key key;
  read(&depth, 1);
  read(&rows, 1);
  read(&key, 1);
  std::vector<Layer> layers(depth);
  read(layers.data(), depth);
  std::vector<float> keeps(depth);
  read(keeps.data(), depth);
  const Index inputs = layers.front().inputs, outputs = layers.back().units;

  Matrices given, results, memory;
  const Matrix x = given.add(rows, inputs), by_out = given.add(rows, outputs);
  const auto weights = given.add_weights<const float>(layers);
  given.read_all();
  const Matrix inferred = results.add(rows, outputs);
  const Matrix out = results.add(rows, outputs), by_x = results.add(rows, inputs);
  const auto by_weights = results.add_weights<float>(layers);

  flush_tiny_numbers_to_zero();
  std::vector<std::thread> helpers;
  const Team team{std::atoi(arguments[2]), [&](auto help) { helpers.emplace_back(help); }};
  const Pass pass{*routines, layers, weights, x, {key, keeps}};
  float* const tape = memory.add(1, tape_size(layers, rows)).data;
  float* const scratch = memory.add(1, scratch_size(layers, rows)).data;
  infer(pass, inferred, memory.add(team.threads, inference_size(layers, rows)).data, team);
  forward(pass, out, tape, team);
  backward(pass, tape, by_out, {by_x, by_weights}, scratch, team);
  results.write_all();
  for (std::thread& helper : helpers) helper.join();
}
