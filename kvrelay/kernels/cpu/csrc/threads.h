// A fork-join team. Each thread has a run of the tasks, so that it knows what to prefetch, and takes
// from the others' once its own is done. So a helper that has lost its core delays no task that it
// has not begun, and for one that it has begun it is brought over to the waiting thread's core.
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

class Team {
 public:
  // Besides `size` threads on its own cores, it has one on each of its neighbour's, if it has a
  // neighbour. Those take a task only while the neighbour is idle.
  Team(int size, const Lending* lending)
      : own_(size), size_(size), lending_(lending ? *lending : Lending{}), seats_(size + lending_.count) {
    for (int seat = 1; seat < int(seats_.size()); ++seat) start(seat);
    mark_busy_until(0);
  }

  ~Team() {
    stopping_ = true;
    for (Seat& seat : seats_) {
      if (seat.thread.joinable()) seat.wake(), seat.thread.join();
    }
  }

  int size() const { return size_; }

  void begin_step() { mark_busy_until(INT64_MAX); }
  void end_step() { mark_busy_until(now_ns() + kBetweenStepsNs); }

  // Settles how many threads the next operation is cut for.
  void muster() { size_ = own_ + (may_borrow() ? lending_.count : 0); }

  // Where a thread's run begins.
  int64_t first_task(int64_t count, int seat) const { return ceil_div(count * seat, size_); }

  template <class Task>
  void run(int64_t count, const Task& task) {
    if (size_ == 1 || count <= 1) {
      for (int64_t i = 0; i < count; ++i) task(i);
      return;
    }
    call_ = [](const void* erased, int64_t i) { (*static_cast<const Task*>(erased))(i); };
    task_ = &task;
    unfinished_ = count;
    for (int seat = size_ - 1; seat >= 0; --seat) {
      const Run run{int32_t(first_task(count, seat)), int32_t(first_task(count, seat + 1))};
      seats_[seat].tasks = run;
      if (run.begin < run.end && seats_[seat].asleep) seats_[seat].wake();
    }
    work(0);
    await_helpers();
  }

 private:
  // Long enough to bridge two operations of one step, short enough that an idle team sleeps.
  static constexpr int64_t kLingerNs = 200'000;
  static constexpr int64_t kBetweenStepsNs = 1'500'000;  // a worker that pauses less is not idle
  static constexpr int kSpins = 256;

  struct alignas(8) Run {
    int32_t begin, end;
  };

  struct alignas(64) Seat {
    std::atomic<Run> tasks{Run{}};
    std::atomic<bool> asleep{false}, working{false}, away{false};
    std::mutex mutex;
    std::condition_variable wakeup;
    std::thread thread;
    clockid_t clock;  // of its CPU time
    cpu_set_t home;

    // Its own thread takes from the front, and others from the back. Negative if none is left.
    int32_t take(bool front) {
      for (Run run = tasks; run.begin < run.end;) {
        const Run rest{run.begin + front, run.end - !front};
        if (tasks.compare_exchange_weak(run, rest)) return front ? run.begin : rest.end;
      }
      return -1;
    }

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

  static cpu_set_t only(int cpu) {
    cpu_set_t set;
    CPU_ZERO(&set);
    CPU_SET(cpu, &set);
    return set;
  }

  // A short wait stays on the core. A longer one offers it to whoever else wants it.
  static void relax(int spins) {
    if (spins > kSpins) return std::this_thread::yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
  }

  void mark_busy_until(int64_t ns) {
    if (lending_.own) __atomic_store_n(lending_.own, ns, __ATOMIC_RELAXED);
  }

  bool may_borrow() const {
    return lending_.count && __atomic_load_n(lending_.neighbour, __ATOMIC_RELAXED) < now_ns();
  }

  bool may_work(int seat) const { return seat < own_ || may_borrow(); }

  void start(int number) {
    Seat& seat = seats_[number];
    if (number < own_) sched_getaffinity(0, sizeof seat.home, &seat.home);
    else seat.home = only(lending_.cpus[number - own_]);
    seat.away = true;
    seat.thread = std::thread([this, number] {
      pthread_setname_np(pthread_self(), "step-helper");
      while (!stopping_) help(number), sleep(seats_[number]);
    });
    pthread_getcpuclockid(seat.thread.native_handle(), &seat.clock);
  }

  // Returns whether there was any. A task that is not yet counted keeps run() from returning.
  bool work(int number) {
    Seat& seat = seats_[number];
    int64_t done = 0;
    for (int turn = 0; turn == 0 || ((done || !number) && turn < size_); ++turn) {
      Seat& from = seats_[turn ? (number + turn) % size_ : number];
      for (int32_t i; !seat.away && may_work(number) && (i = from.take(turn == 0)) >= 0; ++done) {
        if (!done) seat.working = true;
        call_(task_, i);
      }
    }
    if (done) unfinished_ -= done, seat.working = false;
    return done;
  }

  void await_helpers() {
    for (int spins = 0; unfinished_ > 0; ++spins) {
      relax(spins);
      if (spins <= kSpins || spins % 16) continue;
      for (int number = 1; number < size_; ++number) {
        Seat& seat = seats_[number];
        if (!seat.working || seat.away || now_ns(seat.clock) != now_ns(seat.clock)) continue;
        const cpu_set_t here = only(sched_getcpu());
        pthread_setaffinity_np(seat.thread.native_handle(), sizeof here, &here);
        seat.away = true;
      }
    }
  }

  void help(int number) {
    Seat& seat = seats_[number];
    int64_t until = now_ns() + kLingerNs;
    for (int spins = 0;; ++spins) {
      if (seat.away && seat.away.exchange(false)) sched_setaffinity(0, sizeof seat.home, &seat.home);
      if (work(number)) spins = 0, until = now_ns() + kLingerNs;
      else if (!may_work(number) || (spins > kSpins && now_ns() > until)) return;
      else relax(spins);
    }
  }

  // A call that it misses on its way here costs that operation its help, and nothing more.
  void sleep(Seat& seat) {
    std::unique_lock<std::mutex> lock(seat.mutex);
    seat.asleep = true;
    seat.wakeup.wait(lock, [&] { return !seat.asleep || stopping_; });
  }

  const int own_;
  int size_;
  const Lending lending_;
  std::deque<Seat> seats_;  // the caller's, those on its own cores, and those on borrowed ones
  void (*call_)(const void*, int64_t) = nullptr;
  const void* task_ = nullptr;
  alignas(64) std::atomic<int64_t> unfinished_{0};
  alignas(64) std::atomic<bool> stopping_{false};
};
