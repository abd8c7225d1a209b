#include "team.h"

#include <atomic>
#include <cfenv>
#include <chrono>
#include <memory>
#include <span>
#include <thread>

namespace mlpfit {
namespace {

// Waking a thread takes tens of microseconds, so a short wait is spent spinning. A long one means
// that the other thread has lost its core, and may need this one.
constexpr std::chrono::microseconds kLongestSpin{200}, kNap{20};

void pause() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#else
  asm volatile("yield");
#endif
}

// The tasks of one `Team::run`, numbered through all its stages. A helper may arrive after that
// call has returned. It then finds no task left, and never looks at the stages.
class Job {
 public:
  explicit Job(std::span<const Stage> stages) : stages_(stages.data()) {
    for (const Stage& stage : stages) tasks_ += stage.tasks;
    std::fegetenv(&environment_);
  }

  Index claim() { return claimed_++; }

  // Runs this task, and then others until none is left.
  void work_from(Index task, Index worker) {
    for (; task < tasks_; task = claim()) {
      const Stage* stage = stages_;
      Index earlier_tasks = 0;
      while (task >= earlier_tasks + stage->tasks) earlier_tasks += (stage++)->tasks;
      wait_until_done(earlier_tasks);
      stage->run(task - earlier_tasks, worker);
      ++done_;
    }
  }

  // Works as the caller does, which may be flushing tiny numbers to zero.
  void help(Index worker) {
    std::fenv_t own;
    std::fegetenv(&own);
    std::fesetenv(&environment_);
    work_from(claim(), worker);
    std::fesetenv(&own);
  }

  void wait_for_all() const { wait_until_done(tasks_); }

 private:
  void wait_until_done(Index tasks) const {
    if (done_ >= tasks) return;
    const auto end_of_spin = std::chrono::steady_clock::now() + kLongestSpin;
    while (done_ < tasks) {
      if (std::chrono::steady_clock::now() < end_of_spin) {
        pause();
      } else {
        std::this_thread::sleep_for(kNap);
      }
    }
  }

  const Stage* stages_;
  Index tasks_ = 0;
  std::fenv_t environment_;
  std::atomic<Index> claimed_ = 0, done_ = 0;
};

}  // namespace

void Team::run(std::initializer_list<Stage> stages) const {
  if (threads == 1) {
    for (const Stage& stage : stages) {
      for (Index task = 0; task < stage.tasks; ++task) stage.run(task, 0);
    }
    return;
  }
  const auto job = std::make_shared<Job>(stages);
  // Always taking the first task keeps the same rows in this core's cache from pass to pass.
  const Index first = job->claim();
  for (Index helper = 1; helper < threads; ++helper) schedule([=] { job->help(helper); });
  job->work_from(first, 0);
  job->wait_for_all();
}

}  // namespace mlpfit
