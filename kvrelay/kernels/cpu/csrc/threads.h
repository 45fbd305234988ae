// A fork-join thread pool with work stealing, for cores that other processes want too.
//
// Each thread gets a consecutive range of an op's tasks, so it knows which weights to prefetch.
// Once its own range is done, it steals from the others'. So a thread that has lost its core delays
// no task that it has not begun. If it has begun one, the calling thread moves it to the caller's
// own core, which would otherwise only wait.
#pragma once
#include <pthread.h>
#include <sched.h>
#include <time.h>

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <mutex>
#include <thread>

#include "abi.h"
#include "tile.h"

class ThreadPool {
 public:
  // The calling thread counts as one of `own_threads`. With `sharing`, there is also a thread on
  // each of the neighbour's cores, which takes tasks only while the neighbour is idle.
  ThreadPool(int own_threads, const CoreSharing* sharing)
      : own_threads_(own_threads),
        size_(own_threads),
        sharing_(sharing ? *sharing : CoreSharing{}),
        threads_(own_threads + sharing_.num_neighbour_cpus) {
    for (int index = kCaller + 1; index < int(threads_.size()); ++index) start(index);
    mark_busy_until(0);
  }

  ~ThreadPool() {
    stopping_ = true;
    for (Thread& thread : threads_) {
      if (!thread.handle.joinable()) continue;
      thread.wake();
      thread.handle.join();
    }
  }

  // Returns how many threads the current op is divided among.
  int size() const { return size_; }

  // Decides whether the next op borrows the neighbour's cores.
  void update_size() { size_ = own_threads_ + (may_borrow() ? sharing_.num_neighbour_cpus : 0); }

  // These tell the worker that borrows from this one when to stay away.
  void begin_step() { mark_busy_until(INT64_MAX); }
  void end_step() { mark_busy_until(now_ns() + kBetweenStepsNs); }

  // Returns where a thread's range begins.
  int64_t first_task(int64_t num_tasks, int thread) const {
    return ceil_div(num_tasks * thread, size_);
  }

  // Calls task(i) for every i below num_tasks, and returns when all those calls have.
  template <class Task>
  void run(int64_t num_tasks, const Task& task) {
    if (size_ == 1 || num_tasks <= 1) {
      for (int64_t i = 0; i < num_tasks; ++i) task(i);
      return;
    }
    call_task_ = [](const void* erased, int64_t i) { (*static_cast<const Task*>(erased))(i); };
    task_ = &task;
    unfinished_ = num_tasks;
    for (int index = size_ - 1; index >= 0; --index) {
      const TaskRange range{int32_t(first_task(num_tasks, index)),
                            int32_t(first_task(num_tasks, index + 1))};
      threads_[index].tasks = range;
      if (range.begin < range.end && threads_[index].asleep) threads_[index].wake();
    }
    run_tasks(kCaller);
    wait_for_other_threads();
  }

 private:
  static constexpr int kCaller = 0;  // the index of the thread that calls run()
  static constexpr int32_t kNoTask = -1;
  // A thread polls this long for more tasks. That bridges two ops of a step, yet lets an idle pool
  // sleep.
  static constexpr int64_t kPollNs = 200'000;
  // A worker that pauses for less than this after a step does not count as idle.
  static constexpr int64_t kBetweenStepsNs = 1'500'000;
  static constexpr int kSpinsBeforeYield = 256;
  static constexpr int kYieldsPerStallCheck = 16;

  // It fits one atomic word, so that both ends can be taken from without a lock.
  struct alignas(8) TaskRange {
    int32_t begin;
    int32_t end;
  };

  struct alignas(kCacheLineBytes) Thread {
    std::atomic<TaskRange> tasks{TaskRange{}};
    std::atomic<bool> asleep{false};
    std::atomic<bool> working{false};    // It has taken tasks that `unfinished_` still counts.
    std::atomic<bool> displaced{false};  // It must return to `home_cpus` before it takes a task.
    std::mutex mutex;
    std::condition_variable wakeup;
    std::thread handle;
    clockid_t cpu_clock;
    cpu_set_t home_cpus;

    // Returns a task or kNoTask. The owner takes from the front, and others steal from the back.
    int32_t take(bool is_owner) {
      TaskRange range = tasks;
      while (range.begin < range.end) {
        const TaskRange rest = is_owner ? TaskRange{range.begin + 1, range.end}
                                        : TaskRange{range.begin, range.end - 1};
        if (tasks.compare_exchange_weak(range, rest)) return is_owner ? range.begin : rest.end;
      }
      return kNoTask;
    }

    // Returns whether it is on a core just now, in which case its CPU time advances between two
    // reads.
    bool is_running() const { return now_ns(cpu_clock) != now_ns(cpu_clock); }

    void wake() {
      std::lock_guard<std::mutex> lock(mutex);
      asleep = false;
      wakeup.notify_one();
    }
  };

  static int64_t now_ns(clockid_t clock = CLOCK_MONOTONIC) {
    timespec now{};
    clock_gettime(clock, &now);
    return now.tv_sec * 1'000'000'000 + now.tv_nsec;
  }

  static cpu_set_t single_cpu(int cpu) {
    cpu_set_t set;
    CPU_ZERO(&set);
    CPU_SET(cpu, &set);
    return set;
  }

  // A short wait stays on the core. A longer one offers the core to whoever else wants it.
  static void back_off(int spins) {
    if (spins > kSpinsBeforeYield) return std::this_thread::yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
  }

  void mark_busy_until(int64_t time_ns) {
    if (sharing_.own_busy_until_ns) {
      __atomic_store_n(sharing_.own_busy_until_ns, time_ns, __ATOMIC_RELAXED);
    }
  }

  bool may_borrow() const {
    if (!sharing_.num_neighbour_cpus) return false;
    return __atomic_load_n(sharing_.neighbour_busy_until_ns, __ATOMIC_RELAXED) < now_ns();
  }

  bool may_work(int index) const { return index < own_threads_ || may_borrow(); }

  void start(int index) {
    Thread& thread = threads_[index];
    if (index < own_threads_) {
      sched_getaffinity(0, sizeof thread.home_cpus, &thread.home_cpus);
    } else {
      thread.home_cpus = single_cpu(sharing_.neighbour_cpus[index - own_threads_]);
    }
    thread.displaced = true;
    thread.handle = std::thread([this, index] {
      pthread_setname_np(pthread_self(), "step-helper");
      while (!stopping_) {
        poll_for_tasks(index);
        sleep(threads_[index]);
      }
    });
    pthread_getcpuclockid(thread.handle.native_handle(), &thread.cpu_clock);
  }

  // Runs the thread's own tasks, and then steals. Returns whether it ran any.
  bool run_tasks(int index) {
    Thread& self = threads_[index];
    int64_t done = run_tasks_of(self, index, 0);
    // A thread that has not yet counted off its tasks keeps run() from returning. Any other thread
    // but the caller must not steal, because `size_` may be changing for the next op.
    const bool may_steal = done > 0 || index == kCaller;
    for (int offset = 1; may_steal && offset < size_; ++offset) {
      done = run_tasks_of(threads_[(index + offset) % size_], index, done);
    }
    if (done == 0) return false;
    unfinished_ -= done;
    self.working = false;
    return true;
  }

  // Runs tasks from the owner's range on the thread `index`. Returns `done` plus how many it ran.
  int64_t run_tasks_of(Thread& owner, int index, int64_t done) {
    Thread& self = threads_[index];
    while (!self.displaced && may_work(index)) {
      const int32_t task = owner.take(&owner == &self);
      if (task == kNoTask) break;
      if (done == 0) self.working = true;
      call_task_(task_, task);
      ++done;
    }
    return done;
  }

  void wait_for_other_threads() {
    for (int spins = 0; unfinished_ > 0; ++spins) {
      back_off(spins);
      if (spins > kSpinsBeforeYield && spins % kYieldsPerStallCheck == 0) pull_stalled_threads();
    }
  }

  // Moves to this core each thread that lost its own in the middle of a task.
  void pull_stalled_threads() {
    for (int index = kCaller + 1; index < size_; ++index) {
      Thread& thread = threads_[index];
      if (!thread.working || thread.displaced || thread.is_running()) continue;
      const cpu_set_t this_cpu = single_cpu(sched_getcpu());
      pthread_setaffinity_np(thread.handle.native_handle(), sizeof this_cpu, &this_cpu);
      thread.displaced = true;
    }
  }

  // Runs tasks as they come. Returns once none has come for kPollNs, or a borrowed core is wanted
  // back.
  void poll_for_tasks(int index) {
    Thread& self = threads_[index];
    int64_t deadline_ns = now_ns() + kPollNs;
    for (int spins = 0;; ++spins) {
      // The plain read comes first, so that polling does not keep writing to the cache line.
      if (self.displaced && self.displaced.exchange(false)) {
        sched_setaffinity(0, sizeof self.home_cpus, &self.home_cpus);
      }
      if (run_tasks(index)) {
        spins = 0;
        deadline_ns = now_ns() + kPollNs;
        continue;
      }
      if (!may_work(index)) return;
      if (spins > kSpinsBeforeYield && now_ns() > deadline_ns) return;
      back_off(spins);
    }
  }

  // A thread may miss an op that starts as it falls asleep. The others then steal its tasks.
  void sleep(Thread& thread) {
    std::unique_lock<std::mutex> lock(thread.mutex);
    thread.asleep = true;
    thread.wakeup.wait(lock, [&] { return !thread.asleep || stopping_; });
  }

  const int own_threads_;
  int size_;
  const CoreSharing sharing_;
  std::deque<Thread>
      threads_;  // the caller, those on this worker's cores, and those on borrowed ones
  void (*call_task_)(const void*, int64_t) = nullptr;
  const void* task_ = nullptr;
  alignas(kCacheLineBytes) std::atomic<int64_t> unfinished_{0};
  alignas(kCacheLineBytes) std::atomic<bool> stopping_{false};
};
