// A fork-join team. Tasks are claimed, not assigned, so a helper that has lost its core to another
// process delays nothing that it has not already started.
#pragma once
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

class Team {
 public:
  explicit Team(int size) : size_(size) {
    for (int i = 1; i < size; ++i) helpers_.emplace_back([this] { help(); });
  }

  ~Team() {
    stopping_ = true;
    wake();
    for (auto& helper : helpers_) helper.join();
  }

  int size() const { return size_; }

  template <class Task>
  void run(int64_t count, const Task& task) {
    if (size_ == 1 || count <= 1) {
      for (int64_t i = 0; i < count; ++i) task(i);
      return;
    }
    call_ = [](const void* erased, int64_t i) { (*static_cast<const Task*>(erased))(i); };
    task_ = &task;
    count_ = count;
    unfinished_ = count;
    unclaimed_ = count;
    if (sleepers_ > 0) wake();
    drain();
    while (unfinished_ > 0) std::this_thread::yield();
  }

 private:
  using Clock = std::chrono::steady_clock;
  // Long enough to bridge two operations of one step, short enough that an idle team sleeps.
  static constexpr std::chrono::microseconds kLinger{200};

  void drain() {
    for (int64_t left = unclaimed_; left > 0; left = unclaimed_) {
      if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
      call_(task_, count_ - left);  // read after the claim, which keeps run() from returning
      --unfinished_;
    }
  }

  void help() {
    while (!stopping_) {
      drain();
      const auto until = Clock::now() + kLinger;
      while (unclaimed_ == 0 && Clock::now() < until) std::this_thread::yield();
      if (unclaimed_ > 0) continue;
      std::unique_lock<std::mutex> lock(mutex_);
      ++sleepers_;
      wakeup_.wait(lock, [this] { return unclaimed_ > 0 || stopping_; });
      --sleepers_;
    }
  }

  void wake() {
    std::lock_guard<std::mutex> lock(mutex_);
    wakeup_.notify_all();
  }

  const int size_;
  void (*call_)(const void*, int64_t) = nullptr;
  const void* task_ = nullptr;
  int64_t count_ = 0;
  alignas(64) std::atomic<int64_t> unclaimed_{0};
  alignas(64) std::atomic<int64_t> unfinished_{0};
  alignas(64) std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
  std::mutex mutex_;
  std::condition_variable wakeup_;
  std::vector<std::thread> helpers_;
};
