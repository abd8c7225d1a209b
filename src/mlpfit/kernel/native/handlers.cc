// The XLA custom calls: the passes, and three that spare XLA some compiling or copying.
//
// A pass is first given its plan. Each of its other buffers starts with the same number of axes of
// members, which is the rank of x less two. A result has them all in full. An argument has length 1
// along those whose members share it.

#include <algorithm>
#include <string_view>
#include <type_traits>
#include <vector>

#include "gather.h"
#include "passes.h"
#include "xla/ffi/api/ffi.h"

namespace mlpfit {
namespace {

namespace ffi = xla::ffi;

using Buffer = ffi::AnyBuffer;

// What `Passes.plan_for` in `kernel/passes.py` gives. The layers come after it.
struct Plan {
  std::int32_t threads;
  std::int32_t by_member;  // Whether each thread takes whole members, or all share each in turn.
  std::int32_t depth;

  Layers layers() const { return Layers(reinterpret_cast<const Layer*>(this + 1), depth); }
};

// One member's share of each buffer.
struct Member {
  Buffer::Dimensions axes;
  Index number;

  template <typename Value = float>
  std::span<Value> values(Buffer buffer) const {
    const auto lengths = buffer.dimensions();
    Index size = 1;
    for (std::size_t axis = axes.size(); axis < lengths.size(); ++axis) size *= lengths[axis];
    Index start = 0, step = size, rest = number;
    for (std::size_t axis = axes.size(); axis-- > 0; rest /= axes[axis]) {
      if (lengths[axis] > 1) start += rest % axes[axis] * step;
      step *= lengths[axis];
    }
    return {static_cast<Value*>(buffer.untyped_data()) + start, static_cast<std::size_t>(size)};
  }

  Matrix matrix(Buffer buffer) const {
    const Index rows = buffer.dimensions()[axes.size()], columns = buffer.dimensions().back();
    return {rows > 0 ? values(buffer).data() : nullptr, rows, columns, columns};
  }

  // A stack with no dropout is given no words.
  Masks masks(Buffer key, Buffer keeps) const {
    if (key.element_count() == 0) return {};
    const auto words = values<std::uint32_t>(key);
    return {{words[0], words[1]}, values(keeps)};
  }

  // They lie end to end, in one buffer or in several. The gradient of any padding after them is 0.
  template <typename Float, typename NextBuffer>
  std::vector<Weights<Float>> weights(Layers layers, NextBuffer next_buffer) const {
    std::span<Float> left;
    auto found = find_weights<Float>(layers, [&](Index size) {
      if (left.empty()) left = values(next_buffer());
      Float* const taken = left.data();
      left = left.subspan(size);
      return taken;
    });
    if constexpr (!std::is_const_v<Float>) std::ranges::fill(left, 0.0f);
    return found;
  }
};

// The buffers of a call. Its arguments start with x, the key, the chances of keeping a value, and
// the weights. Its first result is a matrix for each member, and its second is memory.
struct Call {
  ffi::RemainingArgs arguments;
  ffi::RemainingRets results;

  Buffer argument(Index i) const { return *arguments.get<Buffer>(i); }
  Buffer result(Index i) const { return **results.get<Buffer>(i); }
  // Where the memory is only to work in, it has a row for each worker.
  float* memory_of(Index worker) const {
    return static_cast<float*>(result(1).untyped_data()) + worker * result(1).dimensions().back();
  }
};

// What a call does for one member. Those that run at once have different workers.
using Run = void (*)(const Call&, Member, const Pass&, const Team&, Index worker);

void run_infer(const Call& call, Member own, const Pass& pass, const Team& team, Index worker) {
  infer(pass, own.matrix(call.result(0)), call.memory_of(worker), team);
}

void run_forward(const Call& call, Member own, const Pass& pass, const Team& team, Index) {
  forward(pass, own.matrix(call.result(0)), own.values(call.result(1)).data(), team);
}

// The arguments end with the tape and the gradient by the outputs. The first result is the gradient
// by x, which has no rows if it is not wanted. Any after the memory are those by the weights.
void run_backward(const Call& call, Member own, const Pass& pass, const Team& team, Index worker) {
  const Index last = call.arguments.size() - 1;
  std::vector<Weights<float>> by_weights;
  if (call.results.size() > 2) {
    by_weights = own.weights<float>(pass.layers, [&, i = 2]() mutable { return call.result(i++); });
  }
  backward(pass, own.values(call.argument(last - 1)).data(), own.matrix(call.argument(last)),
           {own.matrix(call.result(0)), by_weights}, call.memory_of(worker), team);
}

ffi::Error lacks_instruction_set() {
  return {ffi::ErrorCode::kFailedPrecondition,
          "This program was compiled for an instruction set that this processor lacks."};
}

Team team_on(ffi::ThreadPool& pool, Index threads) {
  if (threads == 1) return {};
  return {least(threads, pool.num_threads()),
          [&pool](std::function<void()> help) { pool.Schedule(std::move(help)); }};
}

template <Run run>
ffi::Error for_each_member(ffi::ThreadPool pool, std::string_view instruction_set,
                           ffi::Buffer<ffi::S32> words, ffi::RemainingArgs arguments,
                           ffi::RemainingRets results) {
  const Routines* routines = find_routines(instruction_set);
  if (!routines) return lacks_instruction_set();
  const Plan& plan = *reinterpret_cast<const Plan*>(words.typed_data());
  const Layers layers = plan.layers();
  const Call call{arguments, results};
  const Buffer::Dimensions whole = call.result(0).dimensions(),
                           axes = whole.first(whole.size() - 2);
  Index members = 1;
  for (const Index length : axes) members *= length;

  const Team alone, all = team_on(pool, plan.threads);
  const auto run_member = [&](Index number, Index worker) {
    const Member own{axes, number};
    const auto weights =
        own.weights<const float>(layers, [&, i = 3]() mutable { return call.argument(i++); });
    const Masks masks = own.masks(call.argument(1), call.argument(2));
    const Pass pass{*routines, layers, weights, own.matrix(call.argument(0)), masks};
    run(call, own, pass, plan.by_member ? alone : all, worker);
  };
  (plan.by_member ? all : alone).run({{members, std::ref(run_member)}});
  return ffi::Error::Success();
}

// `sources` has the address and the length of the array that each result takes its rows from.
ffi::Error run_gather(ffi::ThreadPool pool, Index threads, Buffer sources,
                      ffi::Buffer<ffi::S32> numbers, ffi::RemainingRets results) {
  const Index rows = numbers.element_count();
  const Team team = team_on(pool, threads);
  const auto gather_share = [&](Index share, Index) {
    const Index start = rows * share / team.threads, stop = rows * (share + 1) / team.threads;
    for (std::size_t i = 0; i < results.size(); ++i) {
      const Buffer result = **results.get<Buffer>(i);
      const Index row_bytes = result.size_bytes() / rows;
      gather(
          static_cast<const Source*>(sources.untyped_data()) [i], row_bytes,
          { numbers.typed_data() + start, numbers.typed_data() + stop },
          static_cast<char*>(result.untyped_data()) + start * row_bytes);
    }
  };
  team.run({{team.threads, std::ref(gather_share)}});
  return ffi::Error::Success();
}

ffi::Error run_all_finite(ffi::RemainingArgs arrays, ffi::ResultBuffer<ffi::PRED> result) {
  bool are_finite = true;
  for (std::size_t i = 0; i < arrays.size(); ++i) {
    const Buffer array = *arrays.get<Buffer>(i);
    are_finite &= is_finite({static_cast<float*>(array.untyped_data()), array.element_count()});
  }
  *result->typed_data() = are_finite;
  return ffi::Error::Success();
}

ffi::Error run_threefry(std::string_view instruction_set, ffi::RemainingArgs arguments,
                        ffi::ResultBuffer<ffi::U32> first, ffi::ResultBuffer<ffi::U32> second) {
  const Routines* routines = find_routines(instruction_set);
  if (!routines) return lacks_instruction_set();
  Draw draw{{}, first->typed_data(), second->typed_data(), Index(first->element_count())};
  for (int i = 0; i < 4; ++i) {
    const auto words = *arguments.get<ffi::Buffer<ffi::U32>>(i);
    draw.given[i] = {words.typed_data(), words.element_count() == 1};
  }
  routines->draw(draw);
  return ffi::Error::Success();
}

auto binding() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::ThreadPool>()
      .Attr<std::string_view>("instruction_set")
      .Arg<ffi::Buffer<ffi::S32>>()
      .RemainingArgs()
      .RemainingRets();
}

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(mlpfit_infer, for_each_member<run_infer>, binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(mlpfit_forward, for_each_member<run_forward>, binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(mlpfit_backward, for_each_member<run_backward>, binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(mlpfit_gather, run_gather,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Attr<Index>("threads")
                                  .Arg<Buffer>()
                                  .Arg<ffi::Buffer<ffi::S32>>()
                                  .RemainingRets());
XLA_FFI_DEFINE_HANDLER_SYMBOL(mlpfit_all_finite, run_all_finite,
                              ffi::Ffi::Bind().RemainingArgs().Ret<ffi::Buffer<ffi::PRED>>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(mlpfit_threefry, run_threefry,
                              ffi::Ffi::Bind()
                                  .Attr<std::string_view>("instruction_set")
                                  .RemainingArgs()
                                  .Ret<ffi::Buffer<ffi::U32>>()
                                  .Ret<ffi::Buffer<ffi::U32>>());

#pragma GCC visibility pop

}  // namespace mlpfit
