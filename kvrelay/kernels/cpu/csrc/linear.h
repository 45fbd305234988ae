// Matmuls with packed matrices. This file divides them among the threads, converts their inputs,
// and applies the bias, the GLU and the residual to their results. panels.h does the multiplying.
#pragma once
#include <tuple>
#include <vector>

#include "elementwise.h"
#include "panels.h"

// out = matrix x in + bias + residual
struct Matmul {
  const Matrix* matrix;
  Rows in;
  Rows out;
  int64_t rows = 0;
  Rows residual = {};
  const Matrix* up = nullptr;            // If set, out = glu(matrix x in, up x in).
  const Glu* glu = nullptr;              // set if `up` is
  const int32_t* input_rows = nullptr;   // if set, the row of `in` for each row of `out`
  const float* input_factors = nullptr;  // if set, a factor on the input for each row of `out`
};

template <class Format>
class Matmuls {
  using Operand = typename Format::Operand;
  static constexpr int64_t kMaxTaskRows = 22 * kMaxTileRows;

  // A chunk of one matmul's rows, times one panel.
  struct Task {
    const Matmul* matmul;
    int64_t first_row;
    int64_t rows;
    int64_t panel;
    const char* next_weights;  // the panel that its thread is likely to need next

    const char* weights() const { return panel_at<Format>(*matmul->matrix, panel); }
  };

  // All that decides a task's operands: the call of run(), then the input's address, row indices,
  // column order, group size and width, and the task's first row.
  using OperandsKey =
      std::tuple<int64_t, const float*, const int32_t*, const int32_t*, int64_t, int64_t, int64_t>;

  // The operands that a thread made last. Its next task is usually the same rows times the next
  // panel.
  struct OperandCache {
    Scratch memory;
    Operands<Operand> operands;
    OperandsKey key;
  };

 public:
  // Runs matmuls that do not depend on each other. `upcoming` are those that come next, if they are
  // known.
  static void run(ThreadPool& threads, const std::vector<Matmul>& matmuls,
                  const std::vector<Matmul>& upcoming = {}) {
    static std::atomic<int64_t> num_calls;
    thread_local std::vector<Task> tasks;
    make_tasks(matmuls, tasks);

    const int64_t num_tasks = tasks.size();
    for (int64_t i = 0; i < num_tasks; ++i) {
      tasks[i].next_weights = tasks[std::min(i + 1, num_tasks - 1)].weights();
    }
    if (!upcoming.empty()) {
      for (int thread = 0; thread < threads.size(); ++thread) {
        const int64_t last_task = threads.first_task(num_tasks, thread + 1) - 1;
        tasks[last_task].next_weights = first_panel_of_thread(threads, thread, upcoming);
      }
    }
    // `tasks` is thread-local, so the other threads must be given its address.
    const Task* shared_tasks = tasks.data();
    const int64_t call = ++num_calls;
    threads.run(num_tasks, [shared_tasks, call](int64_t i) { run_task(shared_tasks[i], call); });
  }

 private:
  static int64_t num_panels(const Matmul& matmul) {
    return ceil_div(matmul.matrix->outputs, kPanelOutputs);
  }
  static int64_t num_row_chunks(const Matmul& matmul) {
    return ceil_div(matmul.rows, kMaxTaskRows);
  }

  // Orders the tasks by [row chunk][matmul][panel], so that neighbours share their operands.
  static void make_tasks(const std::vector<Matmul>& matmuls, std::vector<Task>& tasks) {
    tasks.clear();
    int64_t max_chunks = 0;
    for (const Matmul& matmul : matmuls) max_chunks = std::max(max_chunks, num_row_chunks(matmul));
    for (int64_t chunk = 0; chunk < max_chunks; ++chunk) {
      for (const Matmul& matmul : matmuls) {
        const int64_t chunks = num_row_chunks(matmul);
        if (chunk >= chunks) continue;
        const int64_t first_row = part_start(matmul.rows, chunks, chunk);
        const int64_t rows = part_start(matmul.rows, chunks, chunk + 1) - first_row;
        for (int64_t panel = 0; panel < num_panels(matmul); ++panel) {
          tasks.push_back({&matmul, first_row, rows, panel, nullptr});
        }
      }
    }
  }

  // Returns the weights with which this thread will begin, once these matmuls are run.
  static const char* first_panel_of_thread(const ThreadPool& threads, int thread,
                                           const std::vector<Matmul>& matmuls) {
    int64_t total_panels = 0;
    for (const Matmul& matmul : matmuls) total_panels += num_panels(matmul);
    int64_t panel =
        threads.first_task(total_panels * num_row_chunks(matmuls[0]), thread) % total_panels;
    const Matmul* matmul = matmuls.data();
    for (; panel >= num_panels(*matmul); ++matmul) panel -= num_panels(*matmul);
    return panel_at<Format>(*matmul->matrix, panel);
  }

  static void run_task(const Task& task, int64_t call) {
    thread_local OperandCache
        caches[2];  // The second is for an `up` that needs operands of its own.
    const Matmul& matmul = *task.matmul;
    const Matrix& matrix = *matmul.matrix;
    const Matrix* up = matmul.up;
    const auto operands_for = [&](const Matrix& factor, OperandCache& cache) {
      const OperandsKey key{call,
                            matmul.in.data + factor.in_offset,
                            matmul.input_rows,
                            factor.input_order,
                            factor.group_size,
                            factor.inputs,
                            task.first_row};
      if (key != cache.key) {
        cache.operands = make_operands(task, factor, cache.memory);
        cache.key = key;
      }
      return cache.operands;
    };
    const auto part_of_task = [&](Rows rows) {
      if (rows.data) {
        rows.data = rows[task.first_row] + matrix.out_offset + task.panel * kPanelOutputs;
      }
      return rows;
    };

    alignas(kCacheLineBytes) float sums[kMaxTaskRows * kPanelOutputs];
    alignas(kCacheLineBytes) float up_sums[kMaxTaskRows * kPanelOutputs];
    const Upcoming after_task{task.next_weights, part_of_task(matmul.out),
                              part_of_task(matmul.residual)};
    multiply_panel<Format>(matrix, task.panel, operands_for(matrix, caches[0]), sums,
                           up ? Upcoming{panel_at<Format>(*up, task.panel)} : after_task);
    const auto write_rows = [&](const auto& glu) INLINED {
      for (int64_t i = 0; i < task.rows; ++i) {
        write_row(matmul, task.panel * kPanelOutputs, task.first_row + i, sums + i * kPanelOutputs,
                  up_sums + i * kPanelOutputs, glu);
      }
    };
    if (!up) return write_rows(nullptr);

    const bool shares_operands =
        up->input_order == matrix.input_order && up->group_size == matrix.group_size;
    multiply_panel<Format>(*up, task.panel, operands_for(*up, caches[shares_operands ? 0 : 1]),
                           up_sums, after_task);
    with_glu_function(*matmul.glu, write_rows);
  }

  // Copies the task's input rows as the matrix needs them: in its order of columns, in the
  // operands' type, and padded with zeros to whole groups.
  static Operands<Operand> make_operands(const Task& task, const Matrix& matrix, Scratch& memory) {
    thread_local Scratch reordered_memory;
    const Matmul& matmul = *task.matmul;
    const int64_t inputs = matrix.inputs;
    const int64_t width = round_up(inputs, matrix.group_size ? matrix.group_size : 1);
    // The stride is an odd multiple of 32, so that the rows fall in different cache sets.
    const int64_t stride = round_up(width, 64) + 32;
    Operand* operands = memory.get<Operand>(task.rows * stride);
    for (int64_t i = 0; i < task.rows; ++i) {
      const int64_t row = task.first_row + i;
      const float* in =
          matmul.in[matmul.input_rows ? matmul.input_rows[row] : row] + matrix.in_offset;
      if (matrix.input_order) {
        float* reordered = reordered_memory.get<float>(inputs + kLanes);
        for (int64_t column = 0; column < inputs; ++column) {
          reordered[column] = in[matrix.input_order[column]];
        }
        in = reordered;
      }
      const float factor = matmul.input_factors ? matmul.input_factors[row] : 1.0f;
      for (int64_t column = 0; column < width; column += kLanes) {
        const Vec x = column < inputs ? load_first(in + column, inputs - column) * factor : Vec{};
        Format::store_operands(operands + i * stride + column, x);
      }
    }
    return {operands, stride, task.rows};
  }

  // Writes one row of one panel's results, from its sums. `glu` is nullptr if there is no `up`.
  template <class GluFunction>
  static INLINE void write_row(const Matmul& matmul, int64_t first_output, int64_t row,
                               const float* sums, const float* up_sums, const GluFunction& glu) {
    const Matrix& matrix = *matmul.matrix;
    const int64_t first_column = matrix.out_offset + first_output;
    const int64_t count = std::min(kPanelOutputs, matrix.outputs - first_output);
    for (int64_t i = 0; i < count; i += kLanes) {
      const auto with_bias = [&](const Matrix& factor, const float* from) INLINED {
        return factor.bias ? load(from + i) + load(factor.bias + first_output + i) : load(from + i);
      };
      Vec result = with_bias(matrix, sums);
      if constexpr (!std::is_null_pointer_v<GluFunction>) {
        result = glu(result, with_bias(*matmul.up, up_sums));
      }
      if (matmul.residual.data) result += load(matmul.residual[row] + first_column + i);
      store_first(matmul.out[row] + first_column + i, result, count - i);
    }
  }
};

// Appends the op's matmuls, if it is a kLinear or a kSwiGlu.
inline void append_matmuls(const Op& op, int64_t rows, std::vector<Matmul>& matmuls) {
  if (op.kind == kSwiGlu) {
    const auto& params = op.params_as<SwiGluParams>();
    Matmul gate_up{&params.gate, op.in[0], op.out, rows};
    gate_up.up = &params.up;
    gate_up.glu = &params.glu;
    matmuls.push_back(gate_up);
  } else if (op.kind == kLinear) {
    const auto* matrices = static_cast<const Matrix*>(op.params);
    for (int64_t i = 0; i < op.num_params; ++i) {
      matmuls.push_back(Matmul{matrices + i, op.in[0], op.out, rows, /*residual=*/op.in[1]});
    }
  }
}

// Runs a kLinear or a kSwiGlu, and prefetches for the next one before `ops_end`.
template <class Format>
void linear(ThreadPool& threads, const Op& op, const Op* ops_end, int64_t rows) {
  thread_local std::vector<Matmul> matmuls;
  thread_local std::vector<Matmul> upcoming;
  matmuls.clear();
  upcoming.clear();
  append_matmuls(op, rows, matmuls);
  for (const Op* next = &op + 1; next < ops_end && upcoming.empty(); ++next) {
    append_matmuls(*next, rows, upcoming);
  }
  Matmuls<Format>::run(threads, matmuls, upcoming);
}
