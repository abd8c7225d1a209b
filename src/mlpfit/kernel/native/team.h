// Sharing tasks between the calling thread and a pool's.

#pragma once

#include <functional>
#include <initializer_list>

#include "matrix.h"

namespace mlpfit {

// Tasks that may run in any order, or at once. The threads of a team are its workers, from 0 up.
struct Stage {
  Index tasks;
  std::function<void(Index task, Index worker)> run;
};

struct Team {
  // Counts the calling thread.
  Index threads = 1;
  // Has another thread call the function, sooner or later.
  std::function<void(std::function<void()>)> schedule;

  // Runs one stage after another. The caller takes every task that no helper has begun, so a busy
  // pool costs it nothing but the help.
  void run(std::initializer_list<Stage> stages) const;
};

}  // namespace mlpfit
